/* What happens to a connection or to the port reaches every thread that it concerns. */
#include "threads.h"

#include "../behaviour/manager.h"

#include <arpa/inet.h>

enum { THREADS = 4 };

/* Returns the requester's id with its route resolved, or the responder's listener. */
static struct rdma_cm_id *find_each_other(struct side *side)
{
    struct sockaddr_in place = {.sin_family = AF_INET}, listening;
    struct rdma_cm_id *id = new_cm_id(side);
    CHECK_EQ(inet_pton(AF_INET, settings.address ? settings.address : "127.0.0.1", &place.sin_addr), 1);
    if (!side->requester) {
        CHECK(rdma_bind_addr(id, (struct sockaddr *)&place) == 0 && rdma_listen(id, 1) == 0);
        place.sin_port = rdma_get_src_port(id);
    }
    exchange(side, &place, &listening, sizeof place);
    if (side->requester) {
        CHECK_OK(rdma_resolve_addr(id, NULL, (struct sockaddr *)&listening, 1000 * settings.patience));
        await_cm_event(id->channel, RDMA_CM_EVENT_ADDR_RESOLVED);
        CHECK_OK(rdma_resolve_route(id, 1000 * settings.patience));
        await_cm_event(id->channel, RDMA_CM_EVENT_ROUTE_RESOLVED);
    }
    return id;
}

/* A link whose QP rdma_cm makes and drives, on rdma_cm's own context, which all threads share. */
static struct link connect_managed(struct side *side)
{
    struct rdma_cm_id *id = find_each_other(side);
    if (!side->requester)
        id = own(side, KIND_ID, await_cm_event(id->channel, RDMA_CM_EVENT_CONNECT_REQUEST));
    side->context = id->verbs;
    side->options.pd = new_pd(side);
    struct ibv_cq *cq = new_cq(side, 16, own(side, KIND_CHANNEL, ibv_create_comp_channel(id->verbs)));
    struct ibv_qp_init_attr init = qp_init_attributes(side, cq, cq);
    struct rdma_conn_param terms = {.responder_resources = 1, .initiator_depth = 1, .retry_count = 7};
    CHECK_OK(rdma_create_qp(id, side->options.pd, &init));
    CHECK_OK((side->requester ? rdma_connect : rdma_accept)(id, &terms));
    await_cm_event(id->channel, RDMA_CM_EVENT_ESTABLISHED);
    return (struct link){.side = side, .id = id, .qp = id->qp, .receiver = id->qp, .send_cq = cq, .recv_cq = cq,
                         .buffer = new_buffer(side, FLOW_MEMORY, FULL_ACCESS)};
}

static void talk_and_disconnect(struct member *member)
{
    struct link link = connect_managed(&member->side);
    drive_to_the_end(&link, start_flow(&link, EVERY_SIZE));
    CHECK_OK(ibv_req_notify_cq(link.recv_cq, 0));
    meet(link.side);

    bool begins = link.side->requester == member->index % 2;
    if (begins)
        CHECK_OK(rdma_disconnect(link.id));
    await_cm_event(link.id->channel, RDMA_CM_EVENT_DISCONNECTED);
    if (!begins)
        CHECK_OK(rdma_disconnect(link.id));

    struct ibv_cq *cq;
    void *context;
    CHECK(readable(link.recv_cq->channel->fd, settings.patience));
    CHECK(ibv_get_cq_event(link.recv_cq->channel, &cq, &context) == 0 && cq == link.recv_cq);
    ibv_ack_cq_events(cq, 1);
    for (int receive = 0; receive < 2; receive++)
        CHECK_EQ(next_completion(cq).status, IBV_WC_WR_FLUSH_ERR);
    rdma_destroy_qp(link.id);
}

PAIR(a_disconnection_wakes_its_thread) { finish_crew(start_crew(side, THREADS, talk_and_disconnect, NULL)); }

static void expect_port_event(struct side *side, enum ibv_event_type type)
{
    struct ibv_async_event event;
    CHECK(readable(side->context->async_fd, settings.patience));
    CHECK_OK(ibv_get_async_event(side->context, &event));
    CHECK(event.event_type == type && event.element.port_num == settings.port);
    ibv_ack_async_event(&event);
}

/* A context reports an event once, so each thread has a further one to listen on. */
static void read_through_an_outage(struct member *member)
{
    struct side *side = &member->side, *listener = (struct side *)member->shared + member->index;
    struct link *link = connect_link(side);
    fill(link->data, KIB, member->index);
    meet(side);
    expect_port_event(listener, IBV_EVENT_PORT_ERR);
    PERFORM(link, IBV_WR_RDMA_READ, .local = part(link->buffer, KIB, KIB), .remote = link->remote);
    CHECK_OK(ibv_query_port(side->context, settings.port, &side->port));
    CHECK_EQ(side->port.state, IBV_PORT_ACTIVE);
    expect_pattern(link->data + KIB, KIB, member->index ^ 1);
    expect_port_event(listener, IBV_EVENT_PORT_ACTIVE);
}

SOLO(a_port_that_is_down_stops_every_thread)
{
    /* The fault's clock starts with the next device. Only the opening has to come before the outage. */
    CHECK_OK(setenv("NICLESS_FAULT", "port-down=700ms+200ms", true));
    struct side sides[THREADS + 1], *common = &sides[THREADS];
    for (size_t i = 0; i < COUNT(sides); i++) {
        sides[i] = (struct side){.type = side->type, .case_name = side->case_name, .socket = -1};
        open_side(&sides[i], 0);
    }
    finish_crew(start_crew(common, THREADS, read_through_an_outage, sides));
    expect_port_event(common, IBV_EVENT_PORT_ERR);
    expect_port_event(common, IBV_EVENT_PORT_ACTIVE);
    expect_no_event(common);
    for (size_t i = 0; i < COUNT(sides); i++)
        close_side(&sides[i]);
}
