/* Shared receive queues. */
#include "suite.h"

static struct ibv_srq_attr query(struct ibv_srq *srq)
{
    struct ibv_srq_attr attributes;
    CHECK_OK(ibv_query_srq(srq, &attributes));
    return attributes;
}

static struct link *loop_with_srq(struct side *side, uint32_t entries, uint32_t posted)
{
    side->options.srq = new_srq(side, entries);
    for (uint32_t id = 0; id < posted; id++)
        CHECK_OK(try_shared_receive(side->options.srq, id, NOTHING));
    return loop_link(side);
}

static void consume(struct link *link, uint64_t id)
{
    PERFORM(link, IBV_WR_SEND, .id = id);
    expect_receive(link, id, 0);
}

SOLO(creation_and_limits, .needs = SRQ)
{
    struct ibv_srq *srq = new_srq(side, 10);
    struct ibv_srq_attr granted = query(srq);
    CHECK(srq->pd == side->pd && srq->srq_context == side);
    CHECK(granted.max_wr >= 10 && granted.max_sge >= 2 && granted.srq_limit == 0);
    struct ibv_srq_init_attr deep = {.attr = {.max_wr = side->device.max_srq_wr + 1, .max_sge = 1}};
    struct ibv_srq_init_attr wide = {.attr = {.max_wr = 1, .max_sge = side->device.max_srq_sge + 1}};
    CHECK_REFUSED(ibv_create_srq(side->pd, &deep), EINVAL);
    CHECK_REFUSED(ibv_create_srq(side->pd, &wide), EINVAL);
    CHECK_EQ(ibv_modify_srq(srq, &(struct ibv_srq_attr){.srq_limit = granted.max_wr + 1}, IBV_SRQ_LIMIT), EINVAL);

    struct ibv_recv_wr wr = {.sg_list = calloc(granted.max_sge + 1, sizeof(struct ibv_sge)),
                             .num_sge = granted.max_sge + 1},
                       *bad;
    own(side, KIND_HEAP, wr.sg_list);
    CHECK_EQ(ibv_post_srq_recv(srq, &wr, &bad), EINVAL);
    for (uint32_t id = 0; id < granted.max_wr; id++)
        CHECK_OK(try_shared_receive(srq, id, NOTHING));
    CHECK_EQ(try_shared_receive(srq, 0, NOTHING), ENOMEM);
}

SOLO(in_use_is_busy, .needs = SRQ)
{
    struct link *link = loop_with_srq(side, 4, 1);
    CHECK_EQ(destroy(side, link->qp->srq), EBUSY);
    consume(link, 0);
}

SOLO(its_qp_takes_no_receives, .needs = SRQ) { CHECK_EQ(try_receive(loop_with_srq(side, 4, 0), 0, NOTHING), EINVAL); }

PAIR(qps_take_receives_in_turn, .types = RC | UD, .needs = SRQ)
{
    enum { MESSAGES = 12, SLOT = 300 };
    side->options.srq = new_srq(side, MESSAGES);
    struct link *links[] = {connect_link(side), connect_link(side), connect_link(side)};
    struct buffer *pool = new_buffer(side, MESSAGES * SLOT, IBV_ACCESS_LOCAL_WRITE);
    for (int id = 0; id < MESSAGES; id++)
        CHECK_OK(try_shared_receive(side->options.srq, id, part(pool, id * SLOT, SLOT)));
    for (int id = 0; id < MESSAGES; id++) {
        struct link *link = links[id * 2 % 5 % COUNT(links)];
        meet(side);
        if (side->requester) {
            fill(link->data, 200 + id, id);
            PERFORM(link, IBV_WR_SEND, .local = part(link->buffer, 0, 200 + id));
        } else {
            expect_receive(link, id, 200 + id);
            expect_pattern(pool->data + id * SLOT + link->header, 200 + id, id);
        }
    }
}

PAIR(long_messages_on_two_qps_do_not_mix, .needs = SRQ)
{
    side->options.srq = new_srq(side, 2);
    side->options.buffer_size = MIB;
    struct link *links[] = {connect_link(side), connect_link(side)};
    for (int i = 0; i < 2; i++)
        if (side->requester)
            fill(links[i]->data, MIB, i);
        else
            CHECK_OK(try_shared_receive(side->options.srq, i, part(links[i]->buffer, 0, MIB)));
    meet(side);
    for (int i = 0; side->requester && i < 2; i++)
        POST(links[i], IBV_WR_SEND, .id = i, .local = part(links[i]->buffer, 0, MIB));
    for (int i = 0; i < 2; i++) {
        struct ibv_wc wc = next_completion(side->requester ? links[i]->send_cq : links[i]->recv_cq);
        CHECK(wc.status == IBV_WC_SUCCESS && wc.wr_id < 2);
        expect_pattern(links[wc.wr_id]->data, MIB, i);
    }
}

SOLO(empty_queue_means_rnr, .needs = SRQ | RNR)
{
    struct link *link = loop_with_srq(side, 4, 0);
    POST(link, IBV_WR_SEND, .id = 1);
    settle();
    expect_empty(link->send_cq);
    CHECK_OK(try_shared_receive(link->qp->srq, 2, NOTHING));
    expect_completion(link->send_cq, 1, IBV_WC_SUCCESS);
    expect_receive(link, 2, 0);
}

SOLO(limit_fires_once_when_the_level_drops_below_it, .needs = SRQ)
{
    struct link *link = loop_with_srq(side, 8, 6);
    struct ibv_srq *srq = link->qp->srq;
    CHECK_OK(ibv_modify_srq(srq, &(struct ibv_srq_attr){.srq_limit = 4}, IBV_SRQ_LIMIT));
    CHECK_EQ(query(srq).srq_limit, 4);
    consume(link, 0);
    consume(link, 1);
    expect_no_event(side);
    consume(link, 2);
    expect_event(side, IBV_EVENT_SRQ_LIMIT_REACHED, srq);
    CHECK_EQ(query(srq).srq_limit, 0);
    consume(link, 3);
    expect_no_event(side);
}

SOLO(failed_qp_leaves_the_receives_to_others, .needs = SRQ)
{
    struct link *failing = loop_with_srq(side, 4, 3), *other = loop_link(side);
    consume(failing, 0);
    set_state(failing, IBV_QPS_ERR);
    consume(other, 1);
    expect_empty(failing->recv_cq);
    expect_event(side, IBV_EVENT_QP_LAST_WQE_REACHED, failing->qp);
    CHECK_OK(destroy(side, failing->qp));
    consume(other, 2);
}

SOLO(resize_keeps_receives, .needs = SRQ_RESIZE)
{
    struct link *link = loop_with_srq(side, 4, 4);
    struct ibv_srq *srq = link->qp->srq;
    consume(link, 0);
    CHECK_OK(ibv_modify_srq(srq, &(struct ibv_srq_attr){.max_wr = 40}, IBV_SRQ_MAX_WR));
    CHECK(query(srq).max_wr >= 40);
    for (int id = 4; id <= 40; id++)
        CHECK_OK(try_shared_receive(srq, id, NOTHING));
    CHECK_EQ(ibv_modify_srq(srq, &(struct ibv_srq_attr){.max_wr = side->device.max_srq_wr + 1}, IBV_SRQ_MAX_WR),
             EINVAL);
    for (int id = 1; id <= 40; id++)
        consume(link, id);
}
