/* Time, for loops that cannot afford a Python call. */
#pragma once
#ifdef _WIN32
#include "windows/clock.h"
#else
#include "posix/clock.h"
#endif
