/* Queue pairs that are made on queues which other threads are using. */
#include "threads.h"

PAIR(a_cq_is_polled_while_its_first_qp_is_made, .cases = "one_cq two_cqs")
{
    struct poller pollers[POLLERS];
    start_pollers(side, pollers);
    for (int i = 0; i < POLLERS; i += 2) {
        if (is_case(side, "one_cq")) {
            make_busy(side, &pollers[i]);
            make_busy(side, &pollers[i + 1]);
        } else {
            pollers[i].flow = start_flow(link_on(side, pollers[i + 1].cq, pollers[i].cq), ENDLESS);
        }
    }
    stop_pollers(side, pollers);
}

/* The first two joins make two groups of two, and the third joins those. */
static void join_in_turn(struct side *side, struct poller pollers[POLLERS])
{
    static const int joins[][2] = {{0, 1}, {3, 2}, {2, 1}};
    struct link *links[COUNT(joins)];
    struct flow *flows[COUNT(joins)];
    for (size_t i = 0; i < COUNT(joins); i++) {
        struct poller *one = &pollers[joins[i][0]], *other = &pollers[joins[i][1]];
        side->options.srq = other->srq;
        links[i] = link_on(side, one->cq, other->srq ? one->cq : other->cq);
        await_rounds(flows[i] = start_flow(links[i], ENDLESS), EVERY_SIZE);
    }
    for (size_t i = 0; i < COUNT(joins); i++) {
        end_flow(flows[i]);
        meet(side);
        CHECK_OK(destroy(side, links[i]->qp));
    }
    stop_pollers(side, pollers);
}

PAIR(a_qp_joins_two_busy_cqs)
{
    struct poller pollers[POLLERS];
    start_busy_pollers(side, pollers);
    join_in_turn(side, pollers);
}

PAIR(a_qp_joins_a_busy_cq_and_a_busy_srq, .needs = SRQ)
{
    struct poller pollers[POLLERS];
    start_pollers(side, pollers);
    for (int i = 0; i < POLLERS; i++) {
        pollers[i].srq = new_srq(side, 16);
        make_busy(side, &pollers[i]);
    }
    join_in_turn(side, pollers);
}
