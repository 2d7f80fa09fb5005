/* Requests that ibv_post_send and ibv_post_recv turn away, and how queue slots come free. */
#include "suite.h"

SOLO(send_before_rts_is_refused, .types = RC | UC | UD, .needs = MANUAL_STATES)
{
    struct link *link = new_link(side);
    for (enum ibv_qp_state state = IBV_QPS_RESET; state < IBV_QPS_RTS; state++) {
        note("state %d", state);
        advance(link, state);
        CHECK_EQ(TRY_POST(link, IBV_WR_SEND, .id = 1), EINVAL);
    }
    advance(link, IBV_QPS_RTS);
    send_to_self(link, 0);
    expect_empty(link->send_cq);
}

SOLO(receive_in_reset_is_refused, .needs = MANUAL_STATES) { CHECK_EQ(try_receive(new_link(side), 1, NOTHING), EINVAL); }

SOLO(work_in_the_error_state_is_flushed, .types = RC | UC | UD, .cases = "send receive")
{
    struct link *link = loop_link(side);
    bool send = is_case(side, "send");
    set_state(link, IBV_QPS_ERR);
    for (int id = 1; id <= 3; id++)
        CHECK_OK(send ? TRY_POST(link, IBV_WR_SEND, .id = id, .unsignalled = id == 2) : try_receive(link, id, NOTHING));
    expect_flushed(send ? link->send_cq : link->recv_cq, 1, 3);
}

SOLO(opcode_that_the_type_lacks, .types = UC | UD)
{
    struct link *link = loop_link(side);
    const enum ibv_wr_opcode opcodes[] = {IBV_WR_RDMA_READ, IBV_WR_ATOMIC_FETCH_AND_ADD, IBV_WR_ATOMIC_CMP_AND_SWP,
                                          IBV_WR_RDMA_WRITE, IBV_WR_RDMA_WRITE_WITH_IMM};
    for (size_t i = 0; i < (side->type == IBV_QPT_UD ? 5 : 3); i++) {
        note("opcode %d", opcodes[i]);
        CHECK_EQ(TRY_POST(link, opcodes[i], .local = part(link->buffer, 0, 8), .remote = link->remote), EINVAL);
    }
    send_to_self(link, 0);
}

SOLO(unknown_opcode)
{
    struct link *link = loop_link(side);
    CHECK_EQ(TRY_POST(link, (enum ibv_wr_opcode)77, .id = 1), EINVAL);
    send_to_self(link, 0);
}

static struct ibv_sge *single_bytes(struct link *link, size_t offset, size_t count)
{
    struct ibv_sge *list = own(link->side, KIND_HEAP, calloc(count, sizeof *list));
    for (size_t i = 0; i < count; i++)
        list[i] = part(link->buffer, offset + i, 1);
    return list;
}

SOLO(send_list_stops_at_the_bad_request)
{
    struct link *link = loop_link(side);
    int most = link->options.cap.max_send_sge;
    struct ibv_send_wr chain[3], *bad = NULL;
    fill(link->data, most, 1);
    for (int i = 0; i < 3; i++) {
        struct request request =
            REQUEST(IBV_WR_SEND, .id = i, .list = single_bytes(link, 0, most + 1), .count = most + (i == 1));
        chain[i] = send_wr(link, &request);
        chain[i].next = i < 2 ? &chain[i + 1] : NULL;
    }
    RECEIVE(link, 1, part(link->buffer, KIB, KIB));
    CHECK_EQ(ibv_post_send(link->qp, chain, &bad), EINVAL);
    CHECK(bad == &chain[1]);
    expect_completion(link->send_cq, 0, IBV_WC_SUCCESS);
    expect_receive(link, 1, most);
    expect_pattern(link->data + KIB, most, 1);
    send_to_self(link, 0);
}

SOLO(receive_list_stops_at_the_bad_request)
{
    struct link *link = loop_link(side);
    int most = link->options.cap.max_recv_sge;
    struct ibv_recv_wr chain[3], *bad = NULL;
    for (int i = 0; i < 3; i++)
        chain[i] =
            (struct ibv_recv_wr){i, i < 2 ? &chain[i + 1] : NULL, single_bytes(link, 0, most + 1), most + (i == 1)};
    CHECK_EQ(ibv_post_recv(link->qp, chain, &bad), EINVAL);
    CHECK(bad == &chain[1]);
    set_state(link, IBV_QPS_ERR);
    expect_flushed(link->recv_cq, 0, 0);
}

SOLO(no_more_sges_than_were_granted, .types = RC | UC | UD, .cases = "none none_inline two two_inline")
{
    unsigned flags = strstr(side->case_name, "inline") ? IBV_SEND_INLINE : 0;
    uint32_t wanted = side->options.cap.max_send_sge = is_case(side, "none") ? 0 : 2;
    side->options.cap.max_inline_data = flags ? 16 : 0;
    struct link *link = loop_link(side);
    int most = link->options.cap.max_send_sge;
    CHECK(flags || most == (int)wanted);
    struct ibv_sge *list = single_bytes(link, 0, most + 1);
    RECEIVE(link, 1, part(link->buffer, KIB, KIB));
    CHECK_EQ(TRY_POST(link, IBV_WR_SEND, .list = list, .count = most + 1, .flags = flags), EINVAL);
    PERFORM(link, IBV_WR_SEND, .list = list, .count = most, .flags = flags);
    expect_receive(link, 1, most);
}

SOLO(inline_limit)
{
    struct link *link = loop_link(side);
    size_t most = link->options.cap.max_inline_data;
    fill(link->data, most, 1);
    RECEIVE(link, 1, part(link->buffer, 16 * KIB, 16 * KIB));
    CHECK_EQ(TRY_POST(link, IBV_WR_SEND, .local = part(link->buffer, 0, most + 1), .flags = IBV_SEND_INLINE), EINVAL);
    PERFORM(link, IBV_WR_SEND, .local = part(link->buffer, 0, most), .flags = IBV_SEND_INLINE);
    expect_receive(link, 1, most);
    expect_pattern(link->data + 16 * KIB, most, 1);
}

static int try_write(struct link *link, uint64_t id, bool unsignalled)
{
    return TRY_POST(link, IBV_WR_RDMA_WRITE, .id = id, .local = part(link->buffer, 0, 8), .remote = at(link->remote, 8),
                    .unsignalled = unsignalled);
}

SOLO(send_slots_are_held_until_a_completion_is_polled, .cases = "signalled last_signalled unsignalled")
{
    side->options.cap.max_send_wr = 8;
    struct link *link = loop_link(side);
    uint32_t depth = link->options.cap.max_send_wr;
    bool all = is_case(side, "signalled"), none = is_case(side, "unsignalled");
    for (int round = 0; round < 2; round++) {
        for (uint32_t id = 1; id <= depth; id++)
            CHECK_OK(try_write(link, id, none || (!all && id < depth)));
        settle();
        CHECK_EQ(try_write(link, 0, false), ENOMEM);
        if (none)
            return;
        for (uint32_t id = all ? 1 : depth; id <= depth; id++)
            expect_completion(link->send_cq, id, IBV_WC_SUCCESS);
    }
}

SOLO(full_receive_queue, .cases = "waiting unpolled")
{
    side->options.cap.max_recv_wr = 8;
    struct link *link = loop_link(side);
    for (uint32_t id = 0; id < link->options.cap.max_recv_wr; id++)
        RECEIVE(link, id, NOTHING);
    CHECK_EQ(try_receive(link, 99, NOTHING), ENOMEM);
    PERFORM(link, IBV_WR_SEND, .id = 1);
    if (is_case(side, "unpolled"))
        CHECK_EQ(try_receive(link, 99, NOTHING), ENOMEM);
    expect_receive(link, 0, 0);
    RECEIVE(link, 99, NOTHING);
}

SOLO(request_is_copied_when_posted, .needs = RNR)
{
    struct link *link = loop_link(side);
    struct request request = REQUEST(IBV_WR_SEND, .id = 1, .local = part(link->buffer, 0, 100));
    struct ibv_send_wr wr = send_wr(link, &request), *bad;
    fill(link->data, 100, 1);
    CHECK_OK(ibv_post_send(link->qp, &wr, &bad));
    explicit_bzero(&request, sizeof request);
    explicit_bzero(&wr, sizeof wr);
    settle();
    RECEIVE(link, 2, part(link->buffer, KIB, 100));
    expect_completion(link->send_cq, 1, IBV_WC_SUCCESS);
    expect_receive(link, 2, 100);
    expect_pattern(link->data + KIB, 100, 1);
}
