/* Between the command line (runner.c) and the running of one test (isolate.c). */
#ifndef RUNNER_H
#define RUNNER_H

#include "suite.h"

/* One test with one QP type, case and arrangement of its sides. */
struct run {
    const struct test *test;
    enum ibv_qp_type type;
    const char *case_name;
    bool two_processes;
};

/* How the second process differs from the first. */
struct peer_settings {
    const char *netns, *device;
    int gid_index; /* negative: the same */
    char *environment[32];
    size_t variables;
};
extern struct peer_settings peer_settings;

/* One side of each test may run on another host (remote.c). */
bool set_remote(const char *place, bool listens);
bool is_remote(void);
bool is_remote_responder(void);
int meet_remote(void);

struct verdict {
    enum { PASSED, FAILED, SKIPPED } outcome;
    char reason[1024];
};

struct verdict run_isolated(const struct run *run);

#endif
