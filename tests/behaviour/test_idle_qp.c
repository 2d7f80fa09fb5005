/* An iWARP queue pair before its connection: it is idle, which shows as INIT, and needs none of InfiniBand's attributes. */
#include "suite.h"

static int modify(struct link *link, enum ibv_qp_state state, int mask)
{
    struct ibv_qp_attr attributes = {.qp_state = state, .port_num = settings.port, .qp_access_flags = REMOTE_ACCESS};
    return ibv_modify_qp(link->qp, &attributes, IBV_QP_STATE | mask);
}

SOLO(takes_receives_and_flushes_them, .needs = IWARP, .cases = "new reset")
{
    struct link *link = new_link(side);
    if (is_case(side, "reset"))
        CHECK_OK(modify(link, IBV_QPS_RESET, 0));
    CHECK_EQ(state_of(link), IBV_QPS_INIT);
    RECEIVE(link, 1, part(link->buffer, 0, 8));
    CHECK(ibv_post_send(link->qp, &(struct ibv_send_wr){.opcode = IBV_WR_SEND}, &(struct ibv_send_wr *){NULL}) != 0);
    CHECK_OK(modify(link, IBV_QPS_ERR, 0));
    expect_flushed(link->recv_cq, 1, 1);
}

SOLO(any_mask_will_do, .needs = IWARP)
{
    const int masks[] = {0, IBV_QP_PORT, IBV_QP_PORT | IBV_QP_ACCESS_FLAGS, IBV_QP_PKEY_INDEX | IBV_QP_QKEY | IBV_QP_SQ_PSN};
    for (size_t i = 0; i < COUNT(masks); i++) {
        note("mask %#x", masks[i]);
        struct link *link = new_link(side);
        CHECK_OK(modify(link, IBV_QPS_INIT, masks[i]));
        CHECK_OK(modify(link, IBV_QPS_RTR, masks[i]));
        CHECK_OK(modify(link, IBV_QPS_INIT, masks[i]));
        CHECK_OK(modify(link, IBV_QPS_ERR, masks[i]));
    }
}
