/* RC retries: a receiver that is not ready, a peer that does not answer, and ends that disagree. */
#include "suite.h"

static void give_up_soon(struct side *side)
{
    side->options.timeout = 10; /* 4 ms */
    side->options.retry_count = 2;
}

PAIR(rnr_waits_for_a_receive, .needs = RNR, .cases = "send write_imm")
{
    enum { MESSAGES = 3, SIZE = 100 * KIB + 1 };
    side->options.buffer_size = MESSAGES * SIZE;
    struct link *link = connect_link(side), *other = connect_link(side);
    for (int i = 0; side->requester && i < MESSAGES; i++) {
        fill(link->data + i * SIZE, SIZE, i);
        POST(link, case_opcode(side), .id = i, .local = part(link->buffer, i * SIZE, SIZE),
             .remote = at(link->remote, i * SIZE));
    }
    for (int i = 0; i < MESSAGES; i++) {
        settle();
        expect_empty(link->send_cq);
        send_marker(other); /* the wait holds up no other QP */
        if (side->requester) {
            expect_completion(link->send_cq, i, IBV_WC_SUCCESS);
        } else {
            RECEIVE(link, i, part(link->buffer, i * SIZE, SIZE));
            expect_receive(link, i, SIZE);
            expect_pattern(link->data + i * SIZE, SIZE, i);
        }
    }
}

PAIR(rnr_holds_back_later_requests, .needs = RNR)
{
    struct link *link = connect_link(side);
    if (side->requester) {
        fill(link->data, 64, 1);
        POST(link, IBV_WR_SEND, .id = 1);
        POST(link, IBV_WR_RDMA_WRITE, .id = 2, .local = part(link->buffer, 0, 64), .remote = link->remote);
    }
    meet(side);
    if (side->requester) {
        expect_completion(link->send_cq, 1, IBV_WC_SUCCESS);
        expect_completion(link->send_cq, 2, IBV_WC_SUCCESS);
    } else {
        settle();
        expect_blank(link->data, 64);
        RECEIVE(link, 1, NOTHING);
        expect_receive(link, 1, 0);
    }
    meet(side);
    expect_only(link->buffer, 0, 64, 1);
}

static void expect_exhaustion(struct link *link, enum ibv_wr_opcode opcode, enum ibv_wc_status status)
{
    RECEIVE(link, 7, NOTHING);
    for (int id = 1; id <= 3; id++)
        POST(link, opcode, .id = id, .local = part(link->buffer, 0, 8), .remote = link->remote);
    expect_completion(link->send_cq, 1, status);
    expect_flushed(link->send_cq, 2, 3);
    expect_flushed(link->recv_cq, 7, 7);
    CHECK_EQ(state_of(link), IBV_QPS_ERR);
}

PAIR(rnr_retries_run_out, .needs = RNR | MANUAL_STATES, .cases = "never-send six-send six-write_imm")
{
    side->options.rnr_retry = is_case(side, "never") ? 0 : 6;
    struct link *link = connect_link(side);
    if (side->requester)
        expect_exhaustion(link, case_opcode(side), IBV_WC_RNR_RETRY_EXC_ERR);
    meet(side);
    if (!side->requester)
        CHECK_EQ(state_of(link), IBV_QPS_RTS);
}

PAIR(rnr_delay_is_the_responders, .needs = RNR | MANUAL_STATES)
{
    side->options.rnr_retry = 2;
    side->options.rnr_timer = side->requester ? 1 : 24; /* 0.01 ms and 40.96 ms */
    struct link *link = connect_link(side);
    double start = now();
    if (side->requester) {
        PERFORM_FAILS(IBV_WC_RNR_RETRY_EXC_ERR, link, IBV_WR_SEND, .id = 1);
        CHECK(now() - start > 0.06); /* a lower bound, which load cannot break */
    }
}

PAIR(silent_peer, .needs = MANUAL_STATES,
     .cases = "destroyed-send reset-send init-send error-send error-write error-read error-atomic_add")
{
    give_up_soon(side);
    struct link *link = introduce_link(side);
    if (side->requester || !is_case(side, "reset"))
        advance(link, !side->requester && is_case(side, "init") ? IBV_QPS_INIT : IBV_QPS_RTS);
    if (!side->requester && is_case(side, "init"))
        RECEIVE(link, 1, part(link->buffer, 0, 8));
    if (!side->requester && is_case(side, "error"))
        set_state(link, IBV_QPS_ERR);
    if (!side->requester && is_case(side, "destroyed"))
        CHECK_OK(destroy(side, link->qp));
    meet(side);
    if (side->requester) {
        fill(link->data, 8, 1);
        expect_exhaustion(link, case_opcode(side), IBV_WC_RETRY_EXC_ERR);
    }
    meet(side);
    expect_empty(link->recv_cq);
    expect_only(link->buffer, 0, side->requester ? 8 : 0, 1);
}

PAIR(peer_that_is_ready_late_gets_the_message, .needs = MANUAL_STATES)
{
    side->options.timeout = 16; /* 8 tries, 0.27 s apart */
    struct link *link = introduce_link(side);
    advance(link, side->requester ? IBV_QPS_RTS : IBV_QPS_INIT);
    if (side->requester) {
        fill(link->data, 5000, 1);
        POST(link, IBV_WR_SEND, .local = part(link->buffer, 0, 5000));
    }
    meet(side);
    if (side->requester) {
        expect_completion(link->send_cq, 0, IBV_WC_SUCCESS);
    } else {
        RECEIVE(link, 0, part(link->buffer, 0, 5000));
        settle();
        advance(link, IBV_QPS_RTR);
        expect_receive(link, 0, 5000);
    }
    expect_only(link->buffer, 0, 5000, 1);
}

PAIR(psn_ahead_of_the_responder_is_never_delivered, .needs = MANUAL_STATES)
{
    give_up_soon(side);
    struct link *link = introduce_link(side);
    link->self.psn = (link->self.psn + 1000) & PSN_MASK;
    advance(link, IBV_QPS_RTS);
    if (!side->requester)
        RECEIVE(link, 1, part(link->buffer, 0, 8));
    meet(side);
    if (side->requester)
        expect_exhaustion(link, IBV_WR_SEND, IBV_WC_RETRY_EXC_ERR);
    meet(side);
    expect_empty(link->recv_cq);
}

/* The responder takes it for a duplicate. What the requester makes of the answer varies. */
PAIR(psn_behind_the_responder_is_never_delivered, .needs = MANUAL_STATES)
{
    give_up_soon(side);
    struct link *link = introduce_link(side);
    link->self.psn = (link->self.psn - 1000) & PSN_MASK;
    advance(link, IBV_QPS_RTS);
    if (!side->requester)
        RECEIVE(link, 1, part(link->buffer, 0, 8));
    meet(side);
    if (side->requester) {
        POST(link, IBV_WR_SEND, .local = part(link->buffer, 0, 8));
        next_completion(link->send_cq);
    }
    meet(side);
    expect_empty(link->recv_cq);
}

PAIR(unequal_mtus_carry_only_what_fits_both, .needs = MANUAL_STATES,
     .cases = "larger-write smaller-write larger-send")
{
    side->options.mtu = side->requester == is_case(side, "larger") ? IBV_MTU_512 : IBV_MTU_256;
    struct link *link = connect_link(side);
    for (int id = 0; !side->requester && id < 2; id++)
        RECEIVE(link, id, part(link->buffer, 0, 2000));
    meet(side);
    if (side->requester) {
        PERFORM(link, case_opcode(side), .local = part(link->buffer, 0, 256), .remote = link->remote);
        PERFORM_FAILS(IBV_WC_REM_INV_REQ_ERR, link, case_opcode(side), .local = part(link->buffer, 0, 2000),
                      .remote = link->remote);
    }
}

PAIR(first_packet_in_rtr_raises_comm_est_once, .types = RC | UC, .needs = MANUAL_STATES)
{
    struct link *link = introduce_link(side);
    advance(link, side->requester ? IBV_QPS_RTS : IBV_QPS_RTR);
    expect_no_event(side);
    send_marker(link);
    send_marker(link);
    if (!side->requester)
        expect_event(side, IBV_EVENT_COMM_EST, link->qp);
    expect_no_event(side);
}
