/* Fixtures for tests in which several threads use one device context. */
#ifndef THREADS_H
#define THREADS_H

#include "../behaviour/suite.h"

#include <limits.h>

/* Threads that each act as a side, on their parent's context and PD (crew.c) */

struct member {
    struct side side; /* its socket leads to the member with the same index on the other side */
    int index;
    void *shared;
    void (*body)(struct member *);
    pthread_t thread;
};
struct crew {
    int size;
    struct member members[];
};

/* Both sides call it. Without another side, members 0 and 1 face each other, then 2 and 3, and so on. */
struct crew *start_crew(struct side *side, int size, void (*body)(struct member *), void *shared);
void finish_crew(struct crew *crew); /* each member has destroyed what it made by then */

/* Checked traffic that is driven by whichever threads poll its CQs (flow.c) */

enum {
    LARGEST = 72 * KIB,
    FLOW_MEMORY = 6 * (LARGEST + 64),
    EVERY_SIZE = 7, /* rounds */
    ENDLESS = INT_MAX,
};

struct flow;
struct link *link_on(struct side *side, struct ibv_cq *send_cq, struct ibv_cq *recv_cq); /* connected; fits a flow */
struct flow *start_flow(struct link *link, int rounds);                                  /* both sides call it */
struct flow *start_flow_in(struct link *link, int rounds, struct buffer memory);
void await_rounds(struct flow *flow, int more);
void end_flow(struct flow *flow); /* waits until the other side has ended it too */
bool has_ended(const struct flow *flow);
bool drive(struct ibv_cq *cq); /* polls once for the flows on it, and says whether anything came */
void drive_to_the_end(struct link *link, struct flow *flow);

/* Threads that do nothing but drive one CQ each (crew.c) */

enum { POLLERS = 4 };

struct poller {
    struct ibv_cq *cq;
    struct flow *flow; /* an endless one, if the poller is busy */
    struct ibv_srq *srq;
    atomic_bool must_stop;
    atomic_long polls;
    pthread_t thread;
};

void start_pollers(struct side *side, struct poller pollers[POLLERS]); /* on new CQs without a QP */
void make_busy(struct side *side, struct poller *poller);
void start_busy_pollers(struct side *side, struct poller pollers[POLLERS]);
void stop_pollers(struct side *side, struct poller pollers[POLLERS]); /* once their flows have shown that they live */
void rest(unsigned *polls_in_vain); /* for a thread that has no deadline */

#endif
