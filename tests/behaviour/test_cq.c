/* Completion queues, their channels, and the rule that destruction waits for acknowledgements. */
#include "suite.h"

static struct ibv_comp_channel *new_channel(struct side *side)
{
    return own(side, KIND_CHANNEL, ibv_create_comp_channel(side->context));
}

static struct ibv_cq *take_event(struct ibv_comp_channel *channel)
{
    struct ibv_cq *cq;
    void *context;
    CHECK(readable(channel->fd, settings.patience));
    CHECK_OK(ibv_get_cq_event(channel, &cq, &context));
    CHECK(context == cq->cq_context);
    return cq;
}

static void expect_notice(struct ibv_cq *cq)
{
    CHECK(take_event(cq->channel) == cq);
    ibv_ack_cq_events(cq, 1);
    CHECK(!readable(cq->channel->fd, 0));
}

static bool stays_quiet(const struct ibv_cq *cq) { return !readable(cq->channel->fd, 0.02); }

static struct link *loop_with_channel(struct side *side)
{
    side->options.recv_cq = new_cq(side, 16, new_channel(side));
    return loop_link(side);
}

static void destroy_loop(struct link *link)
{
    CHECK_OK(destroy(link->side, link->qp));
    CHECK(link->receiver == link->qp || destroy(link->side, link->receiver) == 0);
}

SOLO(creation)
{
    struct ibv_cq *cq = new_cq(side, 100, NULL);
    CHECK(cq->cqe >= 100 && cq->context == side->context && cq->cq_context == side && !cq->channel);
    expect_empty(cq);
    CHECK_REFUSED(ibv_create_cq(side->context, 0, NULL, NULL, 0), EINVAL);
    CHECK_REFUSED(ibv_create_cq(side->context, side->device.max_cqe + 1, NULL, NULL, 0), EINVAL);
    CHECK_REFUSED(ibv_create_cq(side->context, 1, NULL, NULL, side->context->num_comp_vectors), EINVAL);
}

SOLO(in_use_is_busy)
{
    struct link *link = loop_with_channel(side);
    CHECK_EQ(destroy(side, link->send_cq), EBUSY);
    CHECK_EQ(destroy(side, link->recv_cq), EBUSY);
    CHECK_EQ(destroy(side, link->recv_cq->channel), EBUSY);
    send_to_self(link, 0);
}

SOLO(poll_returns_no_more_than_asked)
{
    struct ibv_wc wcs[4];
    struct link *link = loop_link(side);
    for (int id = 0; id < 10; id++)
        RECEIVE(link, id, NOTHING);
    set_state(link, IBV_QPS_ERR);
    for (int id = 0; id < 10;) {
        int polled;
        memset(wcs, BLANK, sizeof wcs);
        AWAIT((polled = ibv_poll_cq(link->recv_cq, 3, wcs)) != 0);
        CHECK(polled > 0 && polled <= 3);
        expect_blank((uint8_t *)&wcs[3], sizeof *wcs);
        for (int i = 0; i < polled; i++)
            CHECK_EQ(wcs[i].wr_id, id++);
    }
}

SOLO(arming_is_good_for_one_event)
{
    struct link *link = loop_with_channel(side);
    struct ibv_cq *cq = link->recv_cq;
    send_to_self(link, 0);
    next_completion(cq);
    CHECK(stays_quiet(cq));
    for (int round = 0; round < 2; round++) {
        CHECK_OK(ibv_req_notify_cq(cq, 0));
        CHECK_OK(ibv_req_notify_cq(cq, 0));
        CHECK(stays_quiet(cq));
        send_to_self(link, 0);
        send_to_self(link, 0);
        next_completion(cq);
        next_completion(cq);
        expect_notice(cq);
        CHECK(stays_quiet(cq));
    }
}

SOLO(solicited_only, .types = RC | UC | UD, .cases = "solicited error widened")
{
    struct link *link = loop_with_channel(side);
    CHECK_OK(ibv_req_notify_cq(link->recv_cq, 1));
    send_to_self(link, 0);
    next_completion(link->recv_cq);
    CHECK(stays_quiet(link->recv_cq));
    if (is_case(side, "error")) {
        RECEIVE(link, 1, NOTHING);
        set_state(link, IBV_QPS_ERR);
    } else if (is_case(side, "widened")) {
        CHECK_OK(ibv_req_notify_cq(link->recv_cq, 0));
        send_to_self(link, 0);
    } else {
        send_to_self(link, IBV_SEND_SOLICITED);
    }
    expect_notice(link->recv_cq);
    next_completion(link->recv_cq);
}

/* UCX polls, arms and sleeps without polling again, and counts on this from mlx5. */
SOLO(arming_fires_for_held_completions, .types = RC | UC | UD)
{
    struct link *link = loop_with_channel(side);
    struct ibv_cq *cq = link->recv_cq;
    expect_empty(cq);
    for (int i = 0; i < 3; i++)
        send_to_self(link, 0);
    next_completion(cq);
    for (int left = 2; left > 0; left--) {
        CHECK_OK(ibv_req_notify_cq(cq, 0));
        expect_notice(cq);
        next_completion(cq);
    }
    CHECK_OK(ibv_req_notify_cq(cq, 0));
    CHECK(stays_quiet(cq));
}

SOLO(arming_fires_for_held_solicited_completions, .cases = "solicited error")
{
    struct link *link = loop_with_channel(side);
    struct ibv_cq *cq = link->recv_cq;
    send_to_self(link, 0);
    if (is_case(side, "error")) {
        RECEIVE(link, 1, NOTHING);
        set_state(link, IBV_QPS_ERR);
    } else {
        send_to_self(link, IBV_SEND_SOLICITED);
        send_to_self(link, 0);
    }
    for (int round = 0; round < 2; round++) {
        CHECK_OK(ibv_req_notify_cq(cq, 1));
        expect_notice(cq);
        next_completion(cq);
    }
    CHECK_OK(ibv_req_notify_cq(cq, 1));
    CHECK(stays_quiet(cq));
}

/* The order of ibv_get_cq_event(3): take the event, arm, and only then poll. */
SOLO(arming_before_the_poll_does_not_repeat_the_event)
{
    struct link *link = loop_with_channel(side);
    struct ibv_cq *cq = link->recv_cq;
    CHECK_OK(ibv_req_notify_cq(cq, 0));
    for (int round = 0; round < 2; round++) {
        send_to_self(link, 0);
        expect_notice(cq);
        CHECK_OK(ibv_req_notify_cq(cq, 0));
        CHECK(stays_quiet(cq));
        next_completion(cq);
    }
}

SOLO(channel_is_readable_exactly_while_an_event_waits)
{
    struct ibv_comp_channel *channel = new_channel(side);
    struct ibv_cq *cq, *sends = new_cq(side, 8, channel), *receives = new_cq(side, 8, channel);
    void *context;
    side->options.send_cq = sends;
    side->options.recv_cq = receives;
    struct link *link = loop_link(side);
    set_nonblocking(channel->fd);
    CHECK_OK(ibv_req_notify_cq(sends, 0) | ibv_req_notify_cq(receives, 0));
    send_to_self(link, 0);
    struct ibv_cq *first = take_event(channel), *second = take_event(channel);
    CHECK(first != second);
    ibv_ack_cq_events(first, 1);
    ibv_ack_cq_events(second, 1);
    CHECK(!readable(channel->fd, 0));
    CHECK_EQ(ibv_get_cq_event(channel, &cq, &context), -1);
    CHECK_EQ(errno, EAGAIN);
}

SOLO(destroy_withdraws_unread_events)
{
    struct link *link = loop_with_channel(side);
    struct ibv_comp_channel *channel = link->recv_cq->channel;
    CHECK_OK(ibv_req_notify_cq(link->recv_cq, 0));
    send_to_self(link, 0);
    CHECK(readable(channel->fd, settings.patience));
    destroy_loop(link);
    CHECK_OK(destroy(side, link->recv_cq));
    CHECK(!readable(channel->fd, 0));
}

/* Both sides sleep between messages, so one lost wake-up is a hang. */
PAIR(ping_pong_on_events_alone, .types = RC | UC | UD)
{
    struct ibv_cq *cq = side->options.send_cq = side->options.recv_cq = new_cq(side, 16, new_channel(side));
    struct link *link = connect_link(side);
    enum { ROUNDS = 300 };
    int received = 0, sent = 0, completed = 0;
    RECEIVE(link, 0, part(link->buffer, 0, 64));
    CHECK_OK(ibv_req_notify_cq(cq, 0));
    meet(side);
    while (received < ROUNDS || completed < ROUNDS) {
        if (sent == completed && sent < received + side->requester && sent < ROUNDS)
            POST(link, IBV_WR_SEND, .id = ++sent, .local = part(link->buffer, 64, 8));
        struct ibv_cq *woken;
        void *context;
        CHECK_OK(ibv_get_cq_event(cq->channel, &woken, &context));
        ibv_ack_cq_events(woken, 1);
        CHECK_OK(ibv_req_notify_cq(cq, 0));
        for (struct ibv_wc wc; ibv_poll_cq(cq, 1, &wc) == 1;) {
            CHECK_EQ(wc.status, IBV_WC_SUCCESS);
            if (wc.opcode == IBV_WC_RECV)
                RECEIVE(link, ++received, part(link->buffer, 0, 64));
            else
                CHECK_EQ(wc.wr_id, ++completed);
        }
    }
}

struct destruction {
    struct side *side;
    void *object;
    atomic_bool done;
};

static void *destroy_in_background(void *argument)
{
    struct destruction *destruction = argument;
    CHECK_OK(destroy(destruction->side, destruction->object));
    destruction->done = true;
    return NULL;
}

SOLO(destroy_waits_for_acknowledgement, .cases = "cq_event async_event", .needs = SRQ)
{
    struct destruction destruction = {.side = side};
    struct ibv_async_event event;
    struct ibv_cq *cq = NULL;
    pthread_t thread;
    if (is_case(side, "cq_event")) {
        struct link *link = loop_with_channel(side);
        CHECK_OK(ibv_req_notify_cq(link->recv_cq, 0));
        send_to_self(link, 0);
        destruction.object = cq = take_event(link->recv_cq->channel);
        destroy_loop(link);
    } else {
        side->options.srq = new_srq(side, 4);
        struct link *link = loop_link(side);
        set_state(link, IBV_QPS_ERR);
        await_event(side, IBV_EVENT_QP_LAST_WQE_REACHED, destruction.object = link->qp, &event);
    }
    CHECK_OK(pthread_create(&thread, NULL, destroy_in_background, &destruction));
    settle();
    CHECK(!destruction.done);
    if (cq)
        ibv_ack_cq_events(cq, 1);
    else
        ibv_ack_async_event(&event);
    pthread_join(thread, NULL);
}

SOLO(holds_cqe_entries_and_then_overruns)
{
    struct ibv_cq *cq = side->options.recv_cq = new_cq(side, 4, NULL);
    side->options.cap.max_recv_wr = 2 * cq->cqe + 2;
    struct link *link = loop_link(side);
    for (int i = 0; i < cq->cqe; i++)
        send_to_self(link, 0);
    expect_no_event(side);
    for (int i = 0; i < 2; i++)
        RECEIVE(link, i, NOTHING);
    for (int i = 0; i < 2; i++)
        POST(link, IBV_WR_SEND, .id = i);
    /* The QP's own fatal event may come first. */
    for (bool overran = false; !overran;) {
        struct ibv_async_event event;
        CHECK(readable(side->context->async_fd, settings.event_patience));
        CHECK_OK(ibv_get_async_event(side->context, &event));
        overran = event.event_type == IBV_EVENT_CQ_ERR;
        CHECK(overran ? event.element.cq == cq : event.event_type == IBV_EVENT_QP_FATAL);
        ibv_ack_async_event(&event);
    }
}

SOLO(resize_keeps_completions)
{
    struct ibv_cq *cq = side->options.recv_cq = new_cq(side, 8, NULL);
    struct link *link = loop_link(side);
    for (int id = 0; id < 40; id++) {
        RECEIVE(link, id, NOTHING);
        PERFORM(link, IBV_WR_SEND, .id = id);
        if (id != 6)
            continue;
        settle();
        CHECK_EQ(ibv_resize_cq(cq, side->device.max_cqe + 1), EINVAL);
        CHECK_OK(ibv_resize_cq(cq, 40));
        CHECK(cq->cqe >= 40);
    }
    /* Shrinking below the content may be refused or ignored, but loses nothing. */
    ibv_resize_cq(cq, 2);
    for (int id = 0; id < 40; id++)
        expect_receive(link, id, 0);
}

SOLO(extended_polling, .types = RC | UD, .needs = SEND_IMMEDIATE)
{
    struct ibv_cq_init_attr_ex init = {.cqe = 16,
                                       .wc_flags = IBV_WC_EX_WITH_BYTE_LEN | IBV_WC_EX_WITH_IMM |
                                                   IBV_WC_EX_WITH_QP_NUM | IBV_WC_EX_WITH_SRC_QP};
    struct ibv_cq_ex *cq = ibv_create_cq_ex(side->context, &init);
    if (!cq && errno == EOPNOTSUPP)
        skip("the device has no extended CQs");
    side->options.recv_cq = own(side, KIND_CQ, ibv_cq_ex_to_cq(cq));
    struct link *link = loop_link(side);
    struct ibv_poll_cq_attr poll = {0};
    CHECK_EQ(ibv_start_poll(cq, &poll), ENOENT);
    for (int id = 1; id <= 5; id++) {
        RECEIVE(link, id, part(link->buffer, KIB, KIB));
        PERFORM(link, IBV_WR_SEND_WITH_IMM, .local = part(link->buffer, 0, id), .immediate = 100 + id);
    }
    for (uint32_t id = 1; id <= 5;) {
        AWAIT(ibv_start_poll(cq, &poll) == 0);
        /* The first batch ends early, and must leave the rest in the queue. */
        do {
            CHECK(cq->status == IBV_WC_SUCCESS && ibv_wc_read_opcode(cq) == IBV_WC_RECV);
            CHECK_EQ(cq->wr_id, id);
            CHECK_EQ(ibv_wc_read_byte_len(cq), link->header + id);
            CHECK_EQ(be32toh(ibv_wc_read_imm_data(cq)), 100 + id);
            CHECK_EQ(ibv_wc_read_qp_num(cq), link->qp->qp_num);
            CHECK(ibv_wc_read_wc_flags(cq) & IBV_WC_WITH_IMM);
            CHECK(side->type != IBV_QPT_UD || ibv_wc_read_src_qp(cq) == link->qp->qp_num);
        } while (++id != 3 && ibv_next_poll(cq) == 0);
        ibv_end_poll(cq);
    }
    RECEIVE(link, 6, NOTHING);
    set_state(link, IBV_QPS_ERR);
    AWAIT(ibv_start_poll(cq, &poll) == 0);
    CHECK(cq->wr_id == 6 && cq->status == IBV_WC_WR_FLUSH_ERR);
    CHECK_EQ(ibv_next_poll(cq), ENOENT);
    ibv_end_poll(cq);
}
