/* Mapped memory and mapped files. A function that maps returns NULL, and sets errno, if it cannot. */
#pragma once
#ifdef _WIN32
#include "windows/pages.h"
#else
#include "posix/pages.h"
#endif
