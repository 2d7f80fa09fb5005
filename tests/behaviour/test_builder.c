/* The ibv_wr_* calls of an extended QP. */
#include "suite.h"

static struct link *extended_loop(struct side *side, uint64_t operations)
{
    side->options.send_ops = operations | IBV_QP_EX_WITH_SEND;
    struct link *link = loop_link(side);
    CHECK(ibv_qp_to_qp_ex(link->qp));
    return link;
}

static struct ibv_qp_ex *start(struct link *link)
{
    struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(link->qp);
    ibv_wr_start(qp);
    return qp;
}

static struct ibv_qp_ex *numbered(struct ibv_qp_ex *qp, uint64_t id)
{
    qp->wr_id = id;
    qp->wr_flags = IBV_SEND_SIGNALED;
    return qp;
}

static void set_data(struct link *link, size_t offset, size_t length)
{
    struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(link->qp);
    if (link->ah)
        ibv_wr_set_ud_addr(qp, link->ah, link->peer.qp_number, QKEY);
    ibv_wr_set_sge(qp, link->buffer->mr->lkey, (uintptr_t)link->data + offset, length);
}

static void expect_done(struct link *link, uint64_t id, enum ibv_wc_opcode opcode)
{
    CHECK_EQ(expect_completion(link->send_cq, id, IBV_WC_SUCCESS).opcode, opcode);
}

SOLO(plain_qp_has_no_builder) { CHECK(!ibv_qp_to_qp_ex(new_link(side)->qp)); }

SOLO(sends, .types = RC | UC | UD, .needs = SEND_IMMEDIATE, .cases = "sge sge_list inline_one inline_list")
{
    struct link *link = extended_loop(side, IBV_QP_EX_WITH_SEND_WITH_IMM);
    struct ibv_sge list[] = {part(link->buffer, 0, 7), part(link->buffer, 7, 53)};
    struct ibv_data_buf pieces[] = {{link->data, 7}, {link->data + 7, 53}};
    fill(link->data, 60, 1);
    RECEIVE(link, 1, part(link->buffer, KIB, KIB));
    struct ibv_qp_ex *qp = start(link);
    ibv_wr_send_imm(numbered(qp, 2), htobe32(77));
    if (link->ah)
        ibv_wr_set_ud_addr(qp, link->ah, link->peer.qp_number, QKEY);
    if (is_case(side, "sge_list"))
        ibv_wr_set_sge_list(qp, 2, list);
    else if (is_case(side, "sge"))
        ibv_wr_set_sge(qp, list->lkey, list->addr, 60);
    else if (is_case(side, "inline_list"))
        ibv_wr_set_inline_data_list(qp, 2, pieces);
    else
        ibv_wr_set_inline_data(qp, link->data, 60);
    if (is_case(side, "inline"))
        blank(link->data, 60);
    CHECK_OK(ibv_wr_complete(qp));
    expect_done(link, 2, IBV_WC_SEND);
    CHECK_EQ(be32toh(expect_receive(link, 1, 60).imm_data), 77);
    expect_pattern(link->data + KIB + link->header, 60, 1);
}

SOLO(batch_of_one_sided_operations, .needs = ATOMICS | WRITE_IMMEDIATE)
{
    struct link *link = extended_loop(side, IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM |
                                                IBV_QP_EX_WITH_RDMA_READ | IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD |
                                                IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP);
    struct remote remote = link->remote;
    uint64_t *words = (uint64_t *)(link->data + 4 * KIB);
    words[0] = 10;
    fill(link->data, KIB, 1);
    RECEIVE(link, 9, NOTHING);
    struct ibv_qp_ex *qp = start(link);
    ibv_wr_rdma_write(numbered(qp, 1), remote.rkey, remote.address + KIB);
    set_data(link, 0, KIB);
    ibv_wr_rdma_write_imm(numbered(qp, 2), remote.rkey, remote.address + 2 * KIB, htobe32(77));
    set_data(link, 0, KIB);
    ibv_wr_rdma_read(numbered(qp, 3), remote.rkey, remote.address + KIB);
    set_data(link, 3 * KIB, KIB);
    ibv_wr_atomic_fetch_add(numbered(qp, 4), remote.rkey, (uintptr_t)words, 5);
    set_data(link, 4 * KIB + 8, 8);
    ibv_wr_atomic_cmp_swp(numbered(qp, 5), remote.rkey, (uintptr_t)words, 15, 99);
    set_data(link, 4 * KIB + 16, 8);
    CHECK_OK(ibv_wr_complete(qp));

    const enum ibv_wc_opcode done[] = {IBV_WC_RDMA_WRITE, IBV_WC_RDMA_WRITE, IBV_WC_RDMA_READ, IBV_WC_FETCH_ADD,
                                       IBV_WC_COMP_SWAP};
    for (size_t i = 0; i < COUNT(done); i++)
        expect_done(link, i + 1, done[i]);
    CHECK_EQ(be32toh(expect_receive(link, 9, KIB).imm_data), 77);
    for (int copy = 1; copy <= 3; copy++)
        expect_pattern(link->data + copy * KIB, KIB, 1);
    CHECK(words[0] == 99 && words[1] == 10 && words[2] == 15);
}

/* A type 2 window is invalidated through the QP that bound it, so that must be its own peer. */
SOLO(bind_and_invalidate, .needs = WINDOWS | MANUAL_STATES)
{
    side->options.mr_access |= IBV_ACCESS_MW_BIND;
    struct link *link =
        extended_loop(side, IBV_QP_EX_WITH_BIND_MW | IBV_QP_EX_WITH_LOCAL_INV | IBV_QP_EX_WITH_SEND_WITH_INV);
    struct ibv_mw *mw = own(side, KIND_MW, ibv_alloc_mw(side->pd, IBV_MW_TYPE_2));
    struct ibv_mw_bind_info info = {link->buffer->mr, (uintptr_t)link->data, 64, IBV_ACCESS_REMOTE_READ};
    uint32_t first = ibv_inc_rkey(mw->rkey), second = ibv_inc_rkey(first);
    RECEIVE(link, 9, part(link->buffer, KIB, 8));
    struct ibv_qp_ex *qp = start(link);
    ibv_wr_bind_mw(numbered(qp, 1), mw, first, &info);
    mw->rkey = first;
    ibv_wr_local_inv(numbered(qp, 2), first);
    ibv_wr_bind_mw(numbered(qp, 3), mw, second, &info);
    ibv_wr_send_inv(numbered(qp, 4), second);
    set_data(link, 0, 8);
    CHECK_OK(ibv_wr_complete(qp));
    const enum ibv_wc_opcode done[] = {IBV_WC_BIND_MW, IBV_WC_LOCAL_INV, IBV_WC_BIND_MW, IBV_WC_SEND};
    for (size_t i = 0; i < COUNT(done); i++)
        expect_done(link, i + 1, done[i]);
    CHECK_EQ(expect_receive(link, 9, 8).invalidated_rkey, second);
}

/* ibv_wr_post(3): after an abort or an error, none of the batch has been posted. */
SOLO(failed_batch_posts_nothing, .cases = "abort too_much_inline too_many_requests")
{
    struct link *link = extended_loop(side, 0);
    RECEIVE(link, 1, part(link->buffer, KIB, 8));
    struct ibv_qp_ex *qp = start(link);
    for (uint32_t i = 0; i <= (is_case(side, "too_many") ? link->options.cap.max_send_wr : 0); i++) {
        ibv_wr_send(numbered(qp, 2));
        set_data(link, 0, 1);
    }
    if (is_case(side, "too_much_inline")) {
        ibv_wr_send(numbered(qp, 3));
        ibv_wr_set_inline_data(qp, link->data, link->options.cap.max_inline_data + 1);
    }
    if (is_case(side, "abort"))
        ibv_wr_abort(qp);
    else
        CHECK(ibv_wr_complete(qp) != 0);

    ibv_wr_send(numbered(start(link), 4));
    set_data(link, 0, 8);
    CHECK_OK(ibv_wr_complete(qp));
    expect_done(link, 4, IBV_WC_SEND);
    expect_receive(link, 1, 8);
    send_to_self(link, 0); /* ibv_post_send works on the same QP */
}

SOLO(inline_data_needs_no_sge)
{
    side->options.cap.max_send_sge = 0;
    struct link *link = extended_loop(side, 0);
    RECEIVE(link, 1, part(link->buffer, KIB, KIB));
    struct ibv_qp_ex *qp = start(link);
    ibv_wr_send(numbered(qp, 2));
    ibv_wr_set_inline_data(qp, link->data, 8);
    CHECK_OK(ibv_wr_complete(qp));
    expect_done(link, 2, IBV_WC_SEND);
    expect_receive(link, 1, 8);
}

SOLO(atomic_uses_eight_bytes_of_a_longer_buffer, .needs = ATOMICS)
{
    struct link *link = extended_loop(side, IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD);
    fill(link->data + KIB, 8, 1);
    struct ibv_qp_ex *qp = start(link);
    ibv_wr_atomic_fetch_add(numbered(qp, 1), link->remote.rkey, link->remote.address + KIB, 0);
    set_data(link, 0, 100);
    CHECK_OK(ibv_wr_complete(qp));
    expect_done(link, 1, IBV_WC_FETCH_ADD);
    expect_pattern(link->data, 8, 1);
    expect_blank(link->data + 8, 100);
}
