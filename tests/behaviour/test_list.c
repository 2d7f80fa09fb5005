/* Lists of short SENDs on queues that have been round many times, with one message or receive unlike the rest. */
#include "suite.h"

enum { LIST = 16, ODD = 9, SIZE = 48, SLOT = 128, WARM_UP_LISTS = 40 };

struct list {
    struct link *link;
    struct buffer *sink;
    struct request sends[LIST];
    struct ibv_sge rooms[LIST][2]; /* the second is unused if it is empty */
};

static void post_receives(struct list *list)
{
    struct ibv_qp *qp = list->link->receiver;
    for (int id = 0; id < LIST; id++) {
        struct ibv_recv_wr wr = {.wr_id = id, .sg_list = list->rooms[id], .num_sge = list->rooms[id][1].length ? 2 : 1};
        struct ibv_recv_wr *bad;
        CHECK_OK(qp->srq ? ibv_post_srq_recv(qp->srq, &wr, &bad) : ibv_post_recv(qp, &wr, &bad));
    }
}

static void post_sends(struct list *list)
{
    struct ibv_send_wr wrs[LIST], *bad;
    for (int id = 0; id < LIST; id++) {
        wrs[id] = send_wr(list->link, &list->sends[id]);
        wrs[id].next = id + 1 < LIST ? &wrs[id + 1] : NULL;
    }
    CHECK_OK(ibv_post_send(list->link->qp, wrs, &bad));
}

static void expect_arrivals(struct list *list, int count)
{
    for (int id = 0; id < count; id++) {
        const struct request *send = &list->sends[id];
        note("message %d", id);
        struct ibv_wc wc = expect_receive(list->link, id, send->local.length);
        CHECK_EQ(wc.wc_flags & IBV_WC_WITH_IMM ? be32toh(wc.imm_data) : 0, send->immediate);
        uint8_t *room = (uint8_t *)(uintptr_t)list->rooms[id][0].addr;
        expect_pattern(room, send->local.length, id);
        expect_blank(room + send->local.length, SLOT - send->local.length);
        blank(room, SLOT);
    }
}

static void finish(struct list *list)
{
    expect_arrivals(list, LIST);
    expect_completion(list->link->send_cq, LIST - 1, IBV_WC_SUCCESS);
}

static void carry(struct list *list)
{
    post_receives(list);
    post_sends(list);
    finish(list);
}

static struct list warm_list(struct side *side)
{
    struct list list = {.link = loop_link(side), .sink = new_buffer(side, LIST * SLOT, IBV_ACCESS_LOCAL_WRITE)};
    for (int id = 0; id < LIST; id++) {
        fill(list.link->data + id * SLOT, SLOT, id);
        list.sends[id] = REQUEST(IBV_WR_SEND, .id = id, .local = part(list.link->buffer, id * SLOT, SIZE),
                                 .unsignalled = id + 1 < LIST);
        list.rooms[id][0] = part(list.sink, id * SLOT, SLOT);
    }
    for (int round = 0; round < WARM_UP_LISTS; round++)
        carry(&list);
    return list;
}

SOLO(odd_one_arrives_in_its_turn, .cases = "longer shorter inline other_source other_sink two_buffers")
{
    struct list list = warm_list(side);
    struct buffer *other = new_buffer(side, SLOT, IBV_ACCESS_LOCAL_WRITE);
    struct request *odd = &list.sends[ODD];
    if (is_case(side, "longer") || is_case(side, "shorter")) {
        odd->local.length += is_case(side, "longer") ? 1 : -1;
    } else if (is_case(side, "inline")) {
        odd->flags = IBV_SEND_INLINE;
    } else if (is_case(side, "other_source")) {
        fill(other->data, SLOT, ODD);
        odd->local = part(other, 0, SIZE);
    } else if (is_case(side, "other_sink")) {
        list.rooms[ODD][0] = part(other, 0, SLOT);
    } else {
        list.rooms[ODD][0].length = 5;
        list.rooms[ODD][1] = part(list.sink, ODD * SLOT + 5, SIZE);
    }
    carry(&list);
}

SOLO(immediate_data_stays_with_its_message, .needs = SEND_IMMEDIATE)
{
    struct list list = warm_list(side);
    for (int id = 3; id <= ODD; id++) {
        list.sends[id].opcode = IBV_WR_SEND_WITH_IMM;
        list.sends[id].immediate = 1000 + id;
    }
    carry(&list);
}

SOLO(solicited_one_raises_the_event)
{
    struct ibv_comp_channel *channel = own(side, KIND_CHANNEL, ibv_create_comp_channel(side->context));
    struct ibv_cq *cq = side->options.recv_cq = new_cq(side, 4 * LIST, channel);
    struct list list = warm_list(side);
    CHECK_OK(ibv_req_notify_cq(cq, 1));
    carry(&list);
    CHECK(!readable(channel->fd, 0));
    list.sends[ODD].flags = IBV_SEND_SOLICITED;
    carry(&list);
    CHECK(readable(channel->fd, settings.event_patience));
}

SOLO(bad_receive_ends_the_list_there, .cases = "small key after right", .needs = MANUAL_STATES)
{
    struct list list = warm_list(side);
    struct ibv_sge *room = &list.rooms[ODD][0];
    if (is_case(side, "small"))
        room->length = SIZE - 1;
    else if (is_case(side, "key"))
        room->lkey ^= 1;
    else if (is_case(side, "after"))
        room->addr = (uintptr_t)list.sink->data + list.sink->size + 1;
    else
        *room = part(new_buffer(side, SLOT, 0), 0, SLOT);
    post_receives(&list);
    post_sends(&list);
    expect_arrivals(&list, ODD);
    expect_completion(list.link->recv_cq, ODD, is_case(side, "small") ? IBV_WC_LOC_LEN_ERR : IBV_WC_LOC_PROT_ERR);
    expect_flushed(list.link->recv_cq, ODD + 1, LIST - 1);
    expect_blank(list.sink->data + ODD * SLOT + SIZE - 1, (LIST - ODD) * SLOT - SIZE + 1);
}

SOLO(bad_source_ends_the_list_there, .cases = "key after", .needs = MANUAL_STATES)
{
    struct list list = warm_list(side);
    if (is_case(side, "key"))
        list.sends[ODD].local.lkey ^= 1;
    else
        list.sends[ODD].local.addr = (uintptr_t)list.link->data + list.link->buffer->size - SIZE + 1;
    post_receives(&list);
    post_sends(&list);
    expect_completion(list.link->send_cq, ODD, IBV_WC_LOC_PROT_ERR);
    expect_flushed(list.link->send_cq, ODD + 1, LIST - 1);
    expect_arrivals(&list, ODD);
    expect_flushed(list.link->recv_cq, ODD, LIST - 1);
}

SOLO(limit_of_a_shared_queue_fires_within_it, .needs = SRQ)
{
    struct ibv_srq *srq = side->options.srq = new_srq(side, 2 * LIST);
    struct list list = warm_list(side);
    post_receives(&list);
    post_receives(&list);
    CHECK_OK(ibv_modify_srq(srq, &(struct ibv_srq_attr){.srq_limit = LIST + ODD}, IBV_SRQ_LIMIT));
    post_sends(&list);
    finish(&list);
    expect_event(side, IBV_EVENT_SRQ_LIMIT_REACHED, srq);
}

SOLO(full_receive_queue_still_refuses)
{
    struct list list = warm_list(side);
    for (uint32_t id = 0; id < list.link->options.cap.max_recv_wr; id++)
        RECEIVE(list.link, id, list.rooms[0][0]);
    CHECK_EQ(try_receive(list.link, 0, list.rooms[0][0]), ENOMEM);
}
