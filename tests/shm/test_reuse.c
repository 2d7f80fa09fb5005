/* What a program stores in a buffer that is its own again never reaches the peer. These run on every transport. */
#include "../behaviour/suite.h"

enum { SIZE = 8 << 20, ROUNDS = 4, OLD = 'o', NEW = 'n' };

static void take_back(struct link *link)
{
    struct side *side = link->side;
    if (is_case(side, "flushed"))
        set_state(link, IBV_QPS_ERR);
    else
        REQUIRE_EQ(destroy(side, is_case(side, "destroyed") ? (void *)link->qp : link->buffer->mr), 0);
}

PROCESS_PAIR(later_stores_stay_at_home, .cases = "flushed-send flushed-write flushed-read destroyed-write destroyed-read "
                                                 "deregistered-send deregistered-write deregistered-read")
{
    enum ibv_wr_opcode opcode = case_opcode(side);
    bool is_source = side->requester != (opcode == IBV_WR_RDMA_READ);
    side->options.buffer_size = SIZE;
    for (int round = 0; round < ROUNDS; round++) {
        struct link *link = connect_link(side);
        if (is_source)
            memset(link->data, OLD, SIZE);
        else if (opcode == IBV_WR_SEND)
            RECEIVE(link, 0, part(link->buffer, 0, SIZE));
        meet(side);
        if (side->requester)
            POST(link, opcode, .local = part(link->buffer, 0, SIZE), .remote = link->remote);
        /* The transfer is under way when the two next meet. */
        if (!is_source)
            AWAIT((usleep(20), *(volatile uint8_t *)link->data == OLD));
        meet(side);
        if (is_source) {
            take_back(link);
            for (size_t at = 0; at < SIZE; at += 4 * KIB)
                link->data[at] = NEW;
        }
        meet(side);
        usleep(5000);
        CHECK(is_source || !memchr(link->data, NEW, SIZE));
    }
}

/* The failure takes back the responder's buffers, but not before the earlier READs have been served. */
PROCESS_PAIR(large_reads_ahead_of_a_bad_one_succeed, .needs = MANUAL_STATES)
{
    side->options.buffer_size = 2 * MIB;
    struct link *link = connect_link(side);
    if (!side->requester)
        fill(link->data, 2 * MIB, 1);
    meet(side);
    if (!side->requester)
        return expect_event(side, IBV_EVENT_QP_ACCESS_ERR, link->qp);
    for (int i = 0; i < 3; i++)
        POST(link, IBV_WR_RDMA_READ, .id = i, .local = part(link->buffer, i % 2 * MIB, MIB), .remote = at(link->remote, i * MIB));
    for (int i = 0; i < 3; i++)
        expect_completion(link->send_cq, i, i < 2 ? IBV_WC_SUCCESS : IBV_WC_REM_ACCESS_ERR);
    expect_pattern(link->data, 2 * MIB, 1);
}
