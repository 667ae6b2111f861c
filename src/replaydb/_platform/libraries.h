/* Functions in other packages' shared libraries. */
#pragma once
#ifdef _WIN32
#include "windows/libraries.h"
#else
#include "posix/libraries.h"
#endif
