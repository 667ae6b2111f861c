/* A file's size, for loops that run without the GIL. */
#pragma once
#ifdef _WIN32
#include "windows/sizes.h"
#else
#include "posix/sizes.h"
#endif
