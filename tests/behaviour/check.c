/* Verdicts, and waiting with a deadline. The first line written to the runner decides a test. */
#define FIXTURE
#include "suite.h"

#include <fcntl.h>
#include <poll.h>
#include <stdarg.h>
#include <time.h>

static _Thread_local struct {
    const char *role, *file;
    int line;
    char note[128];
} place = {.role = "", .file = "setup"};

void set_role(const char *role) { place.role = role; }

void set_place(const char *file, int line)
{
    place.file = file;
    place.line = line;
}

#define FORMAT_INTO(text, format)                       \
    do {                                                \
        va_list arguments;                              \
        va_start(arguments, format);                    \
        vsnprintf(text, sizeof text, format, arguments); \
        va_end(arguments);                              \
    } while (0)

void note(const char *format, ...) { FORMAT_INTO(place.note, format); }

void fail(const char *format, ...)
{
    char text[512];
    FORMAT_INTO(text, format);
    dprintf(settings.verdict_fd, "F%s%s:%d: %s%s%s\n", place.role, basename(place.file), place.line, text,
            *place.note ? "; at " : "", place.note);
    _exit(1);
}

void skip(const char *format, ...)
{
    char text[512];
    FORMAT_INTO(text, format);
    dprintf(settings.verdict_fd, "S%s\n", text);
    _exit(1);
}

void check_equal(const char *expression, long long actual, long long expected)
{
    if (actual != expected)
        fail("%s is %lld, not %lld", expression, actual, expected);
}

double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

void keep_waiting(struct wait *wait, const char *what)
{
    if (wait->rounds++ == 0)
        wait->deadline = now() + settings.patience;
    else if (now() > wait->deadline)
        fail("gave up waiting for %s", what);
    /* The other side, or the device, may need this very core. */
    if (wait->rounds > 50)
        usleep(wait->rounds < 500 ? 20 : 500);
}

void settle(void) { usleep(20 * 1000); }

bool readable(int fd, double seconds)
{
    struct pollfd watched = {.fd = fd, .events = POLLIN};
    return poll(&watched, 1, (int)(seconds * 1000)) == 1;
}

void set_nonblocking(int fd) { REQUIRE(fcntl(fd, F_SETFL, fcntl(fd, F_GETFL) | O_NONBLOCK) == 0); }
