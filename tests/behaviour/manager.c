/* Connecting through rdma_cm, which is the only way on iWARP. */
#define FIXTURE
#include "manager.h"

#include <arpa/inet.h>

struct rdma_cm_id *new_cm_id(struct side *side)
{
    struct rdma_event_channel *channel = own(side, KIND_ID_CHANNEL, rdma_create_event_channel());
    struct rdma_cm_id *id;
    REQUIRE_EQ(rdma_create_id(channel, &id, NULL, RDMA_PS_TCP), 0);
    return own(side, KIND_ID, id);
}

struct rdma_cm_id *await_cm_event(struct rdma_event_channel *channel, enum rdma_cm_event_type type)
{
    struct rdma_cm_event *event;
    if (!readable(channel->fd, settings.patience))
        fail("no %s", rdma_event_str(type));
    REQUIRE_EQ(rdma_get_cm_event(channel, &event), 0);
    if (event->event != type)
        fail("%s (%d), not %s", rdma_event_str(event->event), event->status, rdma_event_str(type));
    struct rdma_cm_id *id = event->id;
    REQUIRE_EQ(rdma_ack_cm_event(event), 0);
    return id;
}

static struct rdma_conn_param terms(const struct link *link)
{
    return (struct rdma_conn_param){.responder_resources = link->options.reads_in,
                                    .initiator_depth = link->options.reads_out, .qp_num = link->qp->qp_num};
}

/* The QP is the test's own, so the first step is too. */
static void initialise(struct link *link)
{
    struct ibv_qp_attr attributes = qp_attributes(link, IBV_QPS_INIT);
    REQUIRE_EQ(ibv_modify_qp(link->qp, &attributes, required_mask(IBV_QPT_RC, IBV_QPS_INIT)), 0);
}

static struct rdma_cm_id *new_listener(struct side *side, struct sockaddr_in *place)
{
    *place = (struct sockaddr_in){.sin_family = AF_INET};
    if (settings.address)
        REQUIRE_EQ(inet_pton(AF_INET, settings.address, &place->sin_addr), 1);
    else if (IN6_IS_ADDR_V4MAPPED((struct in6_addr *)&side->gid))
        memcpy(&place->sin_addr, side->gid.raw + 12, sizeof place->sin_addr);
    else
        fail("the GID holds no IPv4 address; give the device's with --address");
    struct rdma_cm_id *listener = new_cm_id(side);
    REQUIRE_EQ(rdma_bind_addr(listener, (struct sockaddr *)place), 0);
    REQUIRE_EQ(rdma_listen(listener, 1), 0);
    place->sin_port = rdma_get_src_port(listener);
    return listener;
}

static void call(struct link *link, struct sockaddr_in place)
{
    int patience = 1000 * settings.patience;
    struct rdma_cm_id *id = link->id = new_cm_id(link->side);
    REQUIRE_EQ(rdma_resolve_addr(id, NULL, (struct sockaddr *)&place, patience), 0);
    await_cm_event(id->channel, RDMA_CM_EVENT_ADDR_RESOLVED);
    REQUIRE_EQ(rdma_resolve_route(id, patience), 0);
    await_cm_event(id->channel, RDMA_CM_EVENT_ROUTE_RESOLVED);
    initialise(link);
    struct rdma_conn_param ours = terms(link);
    REQUIRE_EQ(rdma_connect(id, &ours), 0);
}

static void answer(struct link *link, struct rdma_cm_id *listener)
{
    link->id = own(link->side, KIND_ID, await_cm_event(listener->channel, RDMA_CM_EVENT_CONNECT_REQUEST));
    REQUIRE_EQ(destroy(link->side, listener), 0);
    initialise(link);
    struct rdma_conn_param ours = terms(link);
    REQUIRE_EQ(rdma_accept(link->id, &ours), 0);
}

static void await_connection(struct link *link) { await_cm_event(link->id->channel, RDMA_CM_EVENT_ESTABLISHED); }

void connect_by_address(struct link *link)
{
    struct sockaddr_in mine = {0}, theirs;
    struct rdma_cm_id *listener = link->side->requester ? NULL : new_listener(link->side, &mine);
    exchange(link->side, &mine, &theirs, sizeof mine);
    if (listener)
        answer(link, listener);
    else
        call(link, theirs);
    await_connection(link);
}

void join_by_address(struct link *caller, struct link *called)
{
    struct sockaddr_in place;
    struct rdma_cm_id *listener = new_listener(called->side, &place);
    call(caller, place);
    answer(called, listener);
    await_connection(caller);
    await_connection(called);
}

void disconnect(struct link *link) { REQUIRE_EQ(rdma_disconnect(link->id), 0); }
void await_disconnection(struct link *link) { await_cm_event(link->id->channel, RDMA_CM_EVENT_DISCONNECTED); }

int destroy_managed(enum kind kind, void *object)
{
    if (kind == KIND_ID)
        return rdma_destroy_id(object);
    rdma_destroy_event_channel(object);
    return 0;
}
