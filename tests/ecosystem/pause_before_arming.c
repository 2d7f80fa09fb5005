// Preloaded into UCX, which empties its channel between its last poll and arming: now and then it is held up just there.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <unistd.h>

int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **cq, void **context) {
    static int empty_looks;
    __typeof__(ibv_get_cq_event) *next = dlsym(RTLD_NEXT, "ibv_get_cq_event");
    int result = next(channel, cq, context), error = errno;
    if (result != 0 && ++empty_looks % 47 == 0) usleep(70000);
    errno = error;
    return result;
}
