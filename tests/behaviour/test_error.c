/* Work that fails: the status on each side, the QP's state, the flush that follows, and the event. */
#include "suite.h"

enum { SIZE = 64 };

static size_t size_for(enum ibv_wr_opcode opcode) { return is_atomic(opcode) ? 8 : SIZE; }

/* No SEND waits for the peer's verdict on iWARP, so there `doomed` comes last. */
static void expect_fatal(struct link *link, struct request doomed, enum ibv_wc_status status)
{
    PERFORM(link, IBV_WR_SEND, .id = 1);
    perform_request(link, doomed, status);
    PERFORM_FAILS(IBV_WC_WR_FLUSH_ERR, link, IBV_WR_SEND, .id = 4);
}

/* Posts `doomed` between a good request and two more. An error completes even when unsignalled. */
static void expect_failure(struct link *link, struct request doomed, enum ibv_wc_status status)
{
    if (is_terminated(link, status))
        return expect_fatal(link, doomed, status);
    struct request requests[] = {REQUEST(IBV_WR_SEND, .id = 1), doomed,
                                 REQUEST(IBV_WR_SEND, .id = 3, .unsignalled = true), REQUEST(IBV_WR_SEND, .id = 4)};
    struct ibv_send_wr chain[COUNT(requests)], *bad;
    requests[1].id = 2;
    requests[1].unsignalled = true;
    for (size_t i = 0; i < COUNT(chain); i++) {
        chain[i] = send_wr(link, &requests[i]);
        chain[i].next = i + 1 < COUNT(chain) ? &chain[i + 1] : NULL;
    }
    CHECK_OK(ibv_post_send(link->qp, chain, &bad));
    expect_completion(link->send_cq, 1, IBV_WC_SUCCESS);
    CHECK_EQ(expect_completion(link->send_cq, 2, status).qp_num, link->qp->qp_num);
    expect_flushed(link->send_cq, 3, 4);
    CHECK_EQ(state_of(link), link->qp->qp_type == IBV_QPT_RC ? IBV_QPS_ERR : IBV_QPS_SQE);
}

/* Receive 1 is for the good request of expect_failure; then come `second` and a spare. */
static void post_receives(struct link *link, struct ibv_sge second)
{
    RECEIVE(link, 1, part(link->buffer, 0, link->header));
    RECEIVE(link, 2, second);
    RECEIVE(link, 3, part(link->buffer, 0, KIB));
    meet(link->side);
}

/* A range of SIZE bytes, or 8 for an atomic, that is wrong in the way that the case names. */
static struct buffer *faulty_range(struct side *side, size_t size, int needed_right, struct ibv_sge *local,
                                   struct remote *remote)
{
    int access = FULL_ACCESS;
    if (is_case(side, "right"))
        access = needed_right == IBV_ACCESS_LOCAL_WRITE ? IBV_ACCESS_REMOTE_READ : FULL_ACCESS & ~needed_right;
    if (is_case(side, "other_pd"))
        side->options.pd = new_pd(side);
    struct buffer *buffer = new_buffer(side, 2 * SIZE, access);
    side->options.pd = side->pd;
    size_t step = size == 8 ? 8 : 1;
    size_t offset = is_case(side, "before") ? -step : is_case(side, "after") ? buffer->size - size + step : 0;
    *local = part(buffer, offset, size);
    *remote = at(remote_of(buffer), offset);
    if (is_case(side, "wrapping"))
        local->addr = remote->address = -(uint64_t)8;
    if (is_case(side, "key")) {
        local->lkey ^= 1;
        remote->rkey ^= 1;
    }
    if (is_case(side, "stale")) {
        CHECK_OK(destroy(side, buffer->mr));
        /* The same memory under a new key does not revive the old one. */
        buffer->mr = own(side, KIND_MR, ibv_reg_mr(side->pd, buffer->data, buffer->size, access));
    }
    return buffer;
}

static int right_for(enum ibv_wr_opcode opcode)
{
    return is_atomic(opcode) ? IBV_ACCESS_REMOTE_ATOMIC
           : opcode == IBV_WR_RDMA_READ ? IBV_ACCESS_REMOTE_READ : IBV_ACCESS_REMOTE_WRITE;
}

static void fail_locally(struct side *side)
{
    enum ibv_wr_opcode opcode = case_opcode(side);
    struct link *link = connect_link(side);
    struct ibv_sge local;
    struct remote unused;
    struct buffer *buffer = faulty_range(side, size_for(opcode), IBV_ACCESS_LOCAL_WRITE, &local, &unused);
    if (!side->requester && right_for(opcode) != IBV_ACCESS_REMOTE_WRITE)
        fill(link->data, SIZE, 1);
    post_receives(link, part(link->buffer, 0, KIB));
    if (side->requester) {
        expect_failure(link, REQUEST(opcode, .local = local, .remote = link->remote), IBV_WC_LOC_PROT_ERR);
        expect_blank(buffer->data, buffer->size);
        if (side->type == IBV_QPT_RC)
            expect_flushed(link->recv_cq, 1, 3);
    } else {
        expect_receive(link, 1, 0);
    }
    meet(side);
    /* Requests behind a READ or atomic may be on their way before its answer finds the bad key. */
    if (!side->requester && is_iwarp(side))
        expect_flushed(link->recv_cq, 2, 3);
    else if (right_for(opcode) == IBV_ACCESS_REMOTE_WRITE)
        expect_empty(link->recv_cq);
}

PAIR(bad_local_range, .cases = "key-send stale-send other_pd-send before-send after-send key-write after-write "
                               "key-read after-read right-read key-atomic_add right-atomic_swap")
{
    fail_locally(side);
}

SOLO(bad_local_key_on_an_idle_qp, .cases = "send write")
{
    struct link *link = loop_link(side);
    struct ibv_sge local = part(link->buffer, 0, SIZE);
    local.lkey ^= 1;
    PERFORM_FAILS(IBV_WC_LOC_PROT_ERR, link, case_opcode(side), .local = local, .remote = link->remote);
    CHECK_EQ(state_of(link), IBV_QPS_ERR);
}

PAIR(bad_local_range_on_unreliable_qp, .types = UC | UD, .cases = "key-send") { fail_locally(side); }

PAIR(send_queue_error_spares_receives_and_can_be_left, .types = UC | UD)
{
    struct link *link = connect_link(side);
    RECEIVE(link, 1, part(link->buffer, 0, KIB));
    if (side->requester) {
        struct ibv_sge local = part(link->buffer, 0, SIZE);
        local.lkey ^= 1;
        PERFORM_FAILS(IBV_WC_LOC_PROT_ERR, link, IBV_WR_SEND, .local = local);
        CHECK_EQ(state_of(link), IBV_QPS_SQE);
        PERFORM_FAILS(IBV_WC_WR_FLUSH_ERR, link, IBV_WR_SEND, .id = 2);
    }
    meet(side);
    if (side->requester) {
        expect_receive(link, 1, 0);
        set_state(link, IBV_QPS_RTS);
    }
    PERFORM(link, IBV_WR_SEND, .id = 3);
    if (!side->requester)
        expect_receive(link, 1, 0);
}

/* The responder refuses `doomed`, changes no byte of `target`, and tells its owner by `event`. */
static void expect_refusal(struct link *link, struct request doomed, const struct buffer *target,
                           enum ibv_wc_status status, enum ibv_event_type event)
{
    struct side *side = link->side;
    post_receives(link, NOTHING);
    if (side->requester) {
        fill(link->data, SIZE, 1);
        expect_failure(link, doomed, status);
        expect_flushed(link->recv_cq, 1, 3);
        expect_only(link->buffer, 0, SIZE, 1);
    }
    meet(side);
    if (side->requester)
        return;
    expect_blank(target->data, target->size);
    expect_receive(link, 1, 0);
    expect_flushed(link->recv_cq, 2, 3);
    CHECK_EQ(state_of(link), IBV_QPS_ERR);
    expect_event(side, event, link->qp);
}

PAIR(bad_remote_range,
     .cases = "key-write stale-write other_pd-write before-write after-write wrapping-write right-write "
              "key-read stale-read other_pd-read before-read after-read wrapping-read right-read "
              "key-atomic_add after-atomic_add right-atomic_add right-atomic_swap")
{
    enum ibv_wr_opcode opcode = case_opcode(side);
    struct link *link = connect_link(side);
    struct ibv_sge unused;
    struct remote remote;
    struct buffer *target = faulty_range(side, size_for(opcode), right_for(opcode), &unused, &remote);
    struct request doomed = REQUEST(opcode, .local = part(link->buffer, 0, size_for(opcode)),
                                    .remote = swap_remote(side, remote), .compare_or_add = 1);
    expect_refusal(link, doomed, target, IBV_WC_REM_ACCESS_ERR, IBV_EVENT_QP_ACCESS_ERR);
}

PAIR(long_write_past_the_end_stays_inside)
{
    side->options.buffer_size = MIB;
    struct link *link = connect_link(side);
    if (side->requester) {
        fill(link->data, MIB, 1);
        PERFORM_FAILS(IBV_WC_REM_ACCESS_ERR, link, IBV_WR_RDMA_WRITE, .local = part(link->buffer, 0, MIB),
                      .remote = at(link->remote, 1));
    }
    meet(side);
    expect_blank(link->data + MIB, 1);
}

PAIR(invalid_request, .needs = MANUAL_STATES,
     .cases = "qp_right-write qp_right-read qp_right-atomic_add no_resources-read no_resources-atomic_add "
              "misaligned-atomic_add misaligned-atomic_swap")
{
    enum ibv_wr_opcode opcode = case_opcode(side);
    if (is_case(side, "qp_right"))
        side->options.qp_access &= ~right_for(opcode);
    if (is_case(side, "no_resources"))
        side->options.reads_in = 0;
    struct link *link = connect_link(side);
    struct request doomed =
        REQUEST(opcode, .local = part(link->buffer, 0, size_for(opcode)),
                .remote = at(link->remote, is_case(side, "misaligned") ? 4 : 0), .compare_or_add = 1);
    expect_refusal(link, doomed, link->buffer, IBV_WC_REM_INV_REQ_ERR, IBV_EVENT_QP_REQ_ERR);
}

static void expect_receive_failure(struct link *link, struct ibv_sge room, size_t sent, enum ibv_wc_status here,
                                   enum ibv_wc_status there)
{
    post_receives(link, room);
    if (link->side->requester) {
        fill(link->data, sent, 1);
        expect_failure(link, REQUEST(IBV_WR_SEND, .local = part(link->buffer, 0, sent)), there);
    }
    meet(link->side);
    if (!link->side->requester) {
        expect_receive(link, 1, 0);
        CHECK_EQ(expect_completion(link->recv_cq, 2, here).qp_num, link->qp->qp_num);
        expect_flushed(link->recv_cq, 3, 3);
        CHECK_EQ(state_of(link), IBV_QPS_ERR);
    }
}

PAIR(receive_too_small, .cases = "empty short long")
{
    size_t room = is_case(side, "empty") ? 0 : is_case(side, "short") ? SIZE : 300 * KIB;
    side->options.buffer_size = room + KIB;
    struct link *link = connect_link(side);
    expect_receive_failure(link, part(link->buffer, 0, room), room + 1, IBV_WC_LOC_LEN_ERR, IBV_WC_REM_INV_REQ_ERR);
    if (!side->requester)
        expect_blank(link->data + room, KIB);
}

PAIR(bad_receive_range, .cases = "key stale other_pd before after right")
{
    struct link *link = connect_link(side);
    struct ibv_sge room;
    struct remote unused;
    struct buffer *buffer = faulty_range(side, SIZE, IBV_ACCESS_LOCAL_WRITE, &room, &unused);
    expect_receive_failure(link, room, SIZE, IBV_WC_LOC_PROT_ERR, IBV_WC_REM_OP_ERR);
    if (!is_case(side, "after"))
        expect_blank(buffer->data, buffer->size);
}

PAIR(unreliable_receive_too_small, .types = UC)
{
    struct link *link = connect_link(side);
    size_t room = link->header + SIZE - 1;
    RECEIVE(link, 1, part(link->buffer, 0, room));
    meet(side);
    if (side->requester) {
        fill(link->data, SIZE, 1);
        PERFORM(link, IBV_WR_SEND, .local = part(link->buffer, 0, SIZE));
    } else {
        expect_completion(link->recv_cq, 1, IBV_WC_LOC_LEN_ERR);
        expect_blank(link->data + room, KIB);
    }
}

/* IBTA's responder class D: neither the queue pair nor the receive is affected. */
PAIR(datagram_too_long_for_its_receive_is_dropped, .types = UD, .cases = "payload-send payload-send_imm list-send")
{
    struct link *link = connect_link(side);
    size_t room = GRH_SIZE + SIZE;
    struct ibv_sge list[] = {part(link->buffer, 0, GRH_SIZE + 1), part(link->buffer, GRH_SIZE + 1, SIZE - 1)};
    struct ibv_recv_wr in_parts = {.wr_id = 1, .sg_list = list, .num_sge = 2}, *bad;
    CHECK_OK(is_case(side, "list") ? ibv_post_recv(link->qp, &in_parts, &bad) : try_receive(link, 1, part(link->buffer, 0, room)));
    RECEIVE(link, 2, part(link->buffer, KIB, KIB));
    meet(side);
    if (side->requester) {
        fill(link->data, 2 * SIZE, 1);
        PERFORM(link, case_opcode(side), .local = part(link->buffer, 0, SIZE + 1));
        PERFORM(link, case_opcode(side), .local = part(link->buffer, 0, 2 * SIZE));
        PERFORM(link, IBV_WR_SEND, .local = part(link->buffer, 0, 8));
        return;
    }
    expect_receive(link, 1, 8);
    expect_blank(link->data + GRH_SIZE + 8, 2 * KIB - GRH_SIZE - 8);
    CHECK_EQ(state_of(link), IBV_QPS_RTS);
    set_state(link, IBV_QPS_ERR);
    expect_flushed(link->recv_cq, 2, 2);
}

SOLO(datagram_too_long_for_a_shared_receive_spends_it, .types = UD, .needs = SRQ)
{
    side->options.srq = new_srq(side, 4);
    struct link *link = loop_link(side);
    for (uint64_t id = 1; id <= 2; id++)
        CHECK_OK(try_shared_receive(side->options.srq, id, part(link->buffer, id * KIB, GRH_SIZE + SIZE)));
    PERFORM(link, IBV_WR_SEND, .local = part(link->buffer, 0, SIZE + 1));
    expect_completion(link->recv_cq, 1, IBV_WC_REM_INV_REQ_ERR);
    PERFORM(link, IBV_WR_SEND, .local = part(link->buffer, 0, SIZE));
    expect_receive(link, 2, SIZE);
}

/* A message that takes a receive reports its bad key there. Other receives are flushed, or stay in their SRQ. */
static void expect_key_to_end_receive(struct side *side, bool is_shared)
{
    enum ibv_wr_opcode opcode = case_opcode(side);
    if (is_iwarp(side) && opcode == IBV_WR_RDMA_WRITE_WITH_IMM)
        skip("on iWARP the immediate data is a message of its own");
    struct ibv_srq *srq = side->options.srq = is_shared ? new_srq(side, 4) : NULL;
    struct link *link = connect_link(side);
    struct ibv_sge unused, room = part(link->buffer, KIB, KIB);
    struct remote remote;
    struct buffer *target = faulty_range(side, SIZE, IBV_ACCESS_REMOTE_WRITE, &unused, &remote);
    for (uint64_t id = 1; id <= 2; id++)
        CHECK_OK(srq ? try_shared_receive(srq, id, room) : try_receive(link, id, room));
    remote = swap_remote(side, remote);
    if (side->requester) {
        fill(link->data, SIZE, 1);
        POST(link, opcode, .local = part(link->buffer, 0, SIZE), .remote = remote, .invalidate = remote.rkey);
        /* The SEND itself has been delivered, so a device may acknowledge it. */
        CHECK(next_completion(link->send_cq).status == IBV_WC_REM_ACCESS_ERR || opcode == IBV_WR_SEND_WITH_INV);
        return;
    }
    struct ibv_wc wc = next_completion(link->recv_cq);
    CHECK_EQ(wc.wr_id, 1);
    /* For a key that cannot be invalidated, devices differ in the status. */
    if (opcode == IBV_WR_SEND_WITH_INV)
        CHECK(wc.status != IBV_WC_SUCCESS && wc.status != IBV_WC_WR_FLUSH_ERR);
    else
        CHECK_EQ(wc.status, IBV_WC_LOC_ACCESS_ERR);
    expect_flushed(link->recv_cq, 2, srq ? 1 : 2);
    expect_blank(target->data, target->size);
    CHECK_EQ(state_of(link), IBV_QPS_ERR);
}

PAIR(bad_key_ends_the_receive, .cases = "key-write_imm stale-write_imm other_pd-write_imm after-write_imm right-write_imm "
                                        "key-send_inv stale-send_inv")
{
    expect_key_to_end_receive(side, false);
}

PAIR(bad_key_ends_the_shared_receive, .needs = SRQ, .cases = "key-write_imm key-send_inv")
{
    expect_key_to_end_receive(side, true);
}

SOLO(datagram_above_the_mtu, .types = UD)
{
    struct link *link = loop_link(side);
    PERFORM_FAILS(IBV_WC_LOC_LEN_ERR, link, IBV_WR_SEND, .local = part(link->buffer, 0, mtu_bytes(link) + 1));
    CHECK_EQ(state_of(link), IBV_QPS_SQE);
}

PAIR(failure_spares_other_qps_on_the_same_cq)
{
    side->options.send_cq = side->options.recv_cq = new_cq(side, 64, NULL);
    struct link *broken = connect_link(side), *sound = connect_link(side);
    if (side->requester)
        PERFORM_FAILS(IBV_WC_REM_ACCESS_ERR, broken, IBV_WR_RDMA_READ, .local = part(broken->buffer, 0, 1),
                      .remote = at(broken->remote, -1));
    send_marker(sound);
    CHECK_EQ(state_of(sound), IBV_QPS_RTS);
}
