/* One thread with many CQs: what it does not poll must go on too. */
#include "threads.h"

/* Never sleeps, so the device cannot take the thread for absent. */
static void spin_for(struct ibv_cq *cq, uint64_t id)
{
    struct ibv_wc wc;
    int polled;
    for (double deadline = now() + settings.patience; (polled = ibv_poll_cq(cq, 1, &wc)) == 0;)
        CHECK(now() < deadline);
    CHECK(polled == 1 && wc.status == IBV_WC_SUCCESS && wc.wr_id == id);
}

enum { LONG = 3 * MIB };

SOLO(only_one_end_of_a_connection_is_polled, .cases = "first second")
{
    side->options.buffer_size = 2 * LONG;
    struct link *links[] = {new_link(side), new_link(side)};
    struct link *polled = links[is_case(side, "second")], *left = links[is_case(side, "first")];
    join_links(links[0], links[1]);
    for (size_t size = 3; size <= LONG; size *= 32) {
        note("%zu bytes", size);
        fill(left->data, size, size);
        RECEIVE(polled, 1, part(polled->buffer, 0, size));
        POST(left, IBV_WR_SEND, .id = size, .local = part(left->buffer, 0, size));
        spin_for(polled->recv_cq, 1);
        expect_pattern(polled->data, size, size);
        POST(polled, IBV_WR_RDMA_WRITE, .id = 2, .local = part(polled->buffer, 0, size), .remote = at(polled->remote, LONG));
        POST(polled, IBV_WR_RDMA_READ, .id = 3, .local = part(polled->buffer, LONG, size), .remote = at(polled->remote, LONG));
        spin_for(polled->send_cq, 2);
        spin_for(polled->send_cq, 3);
        expect_pattern(polled->data + LONG, size, size);
    }
    for (size_t size = 3; size <= LONG; size *= 32)
        expect_completion(left->send_cq, size, IBV_WC_SUCCESS);
}

/* The responder spins on one link for a word that is sent only after long messages have crossed the other. */
PAIR(only_one_of_two_connections_is_polled, .cases = "first second")
{
    side->options.buffer_size = 2 * LONG;
    struct link *first = connect_link(side), *second = connect_link(side);
    struct link *polled = is_case(side, "first") ? first : second, *left = polled == first ? second : first;
    fill(left->data, LONG, side->requester);
    RECEIVE(left, 1, part(left->buffer, LONG, LONG));
    RECEIVE(polled, 2, part(polled->buffer, 0, 8));
    meet(side);
    POST(left, IBV_WR_SEND, .id = 3, .local = part(left->buffer, 0, LONG));
    if (!side->requester)
        spin_for(polled->recv_cq, 2);
    expect_completion(left->send_cq, 3, IBV_WC_SUCCESS);
    expect_receive(left, 1, LONG);
    expect_pattern(left->data + LONG, LONG, !side->requester);
    if (side->requester) {
        PERFORM(left, IBV_WR_RDMA_READ, .local = part(left->buffer, 0, LONG), .remote = left->remote);
        expect_pattern(left->data, LONG, false);
        PERFORM(polled, IBV_WR_SEND, .local = part(polled->buffer, 0, 8));
    }
}

PAIR(one_channel_wakes_for_many_cqs)
{
    enum { CQS = 12 };
    struct ibv_comp_channel *channel = own(side, KIND_CHANNEL, ibv_create_comp_channel(side->context));
    struct flow *flows[CQS];
    for (int i = 0; i < CQS; i++) {
        struct ibv_cq *cq = new_cq(side, 16, channel);
        CHECK_OK(ibv_req_notify_cq(cq, 0));
        flows[i] = start_flow(link_on(side, cq, cq), 2 * EVERY_SIZE + i);
    }
    for (int i = 0; i < CQS; i++)
        while (!has_ended(flows[i])) {
            struct ibv_cq *cq;
            void *context;
            CHECK(readable(channel->fd, settings.patience));
            CHECK_OK(ibv_get_cq_event(channel, &cq, &context));
            ibv_ack_cq_events(cq, 1);
            CHECK_OK(ibv_req_notify_cq(cq, 0));
            while (drive(cq))
                continue;
        }
}
