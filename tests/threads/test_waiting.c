/* The device guesses what a waiting program does next. Here the program keeps a habit, and then breaks it. */
#include "threads.h"

enum { ROUNDS = 300 };

static void take_event(struct ibv_cq *cq)
{
    struct ibv_cq *fired;
    CHECK_OK(ibv_get_cq_event(cq->channel, &fired, &(void *){NULL}));
    CHECK(fired == cq);
    ibv_ack_cq_events(cq, 1);
    CHECK_OK(ibv_req_notify_cq(cq, 0));
}

static void sleep_for_receive(struct link *link, uint64_t id, bool on_the_descriptor)
{
    struct ibv_wc wc;
    do {
        CHECK(!on_the_descriptor || readable(link->recv_cq->channel->fd, settings.patience));
        take_event(link->recv_cq);
    } while (ibv_poll_cq(link->recv_cq, 1, &wc) == 0);
    CHECK(wc.status == IBV_WC_SUCCESS && wc.wr_id == id);
}

PAIR(a_program_that_blocked_for_events_goes_elsewhere)
{
    side->options.recv_cq = new_cq(side, 4, own(side, KIND_CHANNEL, ibv_create_comp_channel(side->context)));
    struct link *link = connect_link(side);
    CHECK_OK(ibv_req_notify_cq(link->recv_cq, 0));
    RECEIVE(link, 0, part(link->buffer, 0, 8));
    meet(side);
    for (int round = 0; round < ROUNDS; round++) {
        if (side->requester)
            PERFORM(link, IBV_WR_SEND, .local = part(link->buffer, 8, 8));
        sleep_for_receive(link, round, round % 10 == 9);
        RECEIVE(link, round + 1, part(link->buffer, 0, 8));
        if (!side->requester)
            POST(link, IBV_WR_SEND, .id = round, .local = part(link->buffer, 8, 8));
        if (round % 25 == 24) {
            /* The responder is in no verbs call. */
            fill(link->data + 64, 64, round + side->requester);
            meet(side);
            if (side->requester) {
                PERFORM(link, IBV_WR_RDMA_READ, .local = part(link->buffer, 128, 64), .remote = at(link->remote, 64));
                expect_pattern(link->data + 128, 64, round);
            }
            meet(side);
        }
        if (!side->requester)
            expect_completion(link->send_cq, round, IBV_WC_SUCCESS);
    }
}

/* Each spins on the last byte of the other's WRITE. Now and then the answer waits for the requester's poll to return. */
PAIR(turns_at_writes_with_answers_that_come_late, .cases = "8 20000 300000")
{
    size_t size = atoi(side->case_name);
    side->options.buffer_size = 2 * size;
    struct link *link = connect_link(side);
    _Atomic uint8_t *last = (_Atomic uint8_t *)&link->data[2 * size - 1];
    for (int round = 1; round <= 60; round++) {
        for (int writer = 1; writer >= 0; writer--) {
            if (writer == side->requester) {
                fill(link->data, size - 1, round + writer);
                link->data[size - 1] = round;
                PERFORM(link, IBV_WR_RDMA_WRITE, .local = part(link->buffer, 0, size), .remote = at(link->remote, size));
            } else {
                AWAIT(*last == round);
                expect_pattern(link->data + size, size - 1, round + writer);
            }
            if (writer && round % 10 == 0)
                meet(side);
        }
    }
}
