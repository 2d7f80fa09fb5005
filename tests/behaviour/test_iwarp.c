/* The rules that iWARP has and InfiniBand has not. */
#include "suite.h"

PAIR(send_without_a_receive_ends_the_connection, .needs = IWARP)
{
    struct link *link = connect_link(side);
    if (side->requester) {
        RECEIVE(link, 1, NOTHING);
        PERFORM(link, IBV_WR_SEND, .local = part(link->buffer, 0, 8));
        expect_flushed(link->recv_cq, 1, 1);
    }
    await_disconnection(link);
    AWAIT(state_of(link) == IBV_QPS_ERR);
}

PAIR(read_takes_one_sge, .needs = IWARP)
{
    struct link *link = connect_link(side);
    struct ibv_sge list[] = {part(link->buffer, 0, 8), part(link->buffer, 8, 8)};
    CHECK_EQ(side->device.max_sge_rd, 1);
    CHECK_EQ(TRY_POST(link, IBV_WR_RDMA_READ, .list = list, .count = 2, .remote = link->remote), EINVAL);
}

PAIR(send_has_no_immediate_data, .needs = IWARP) { CHECK(TRY_POST(connect_link(side), IBV_WR_SEND_WITH_IMM) != 0); }

PAIR(what_completed_before_the_end_arrives, .needs = IWARP, .cases = "disconnect destroy")
{
    size_t size = side->options.buffer_size = 6 * MIB;
    struct link *link = connect_link(side);
    RECEIVE(link, 1, part(link->buffer, 0, size));
    RECEIVE(link, 2, NOTHING);
    meet(side);
    if (side->requester) {
        fill(link->data, size, 1);
        PERFORM(link, IBV_WR_SEND, .local = part(link->buffer, 0, size));
        blank(link->data, size);
        if (is_case(side, "destroy"))
            CHECK_OK(destroy(side, link->qp));
        else
            disconnect(link);
    } else {
        expect_receive(link, 1, size);
        expect_pattern(link->data, size, 1);
        expect_flushed(link->recv_cq, 2, 2);
    }
    await_disconnection(link);
}
