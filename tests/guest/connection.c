/* See connection.h. */
#include "connection.h"

#include <string.h>

struct rdma_cm_id *expect_event(struct rdma_event_channel *events, enum rdma_cm_event_type type)
{
	struct rdma_cm_event *event;
	CHECK(TEMP_FAILURE_RETRY(rdma_get_cm_event(events, &event)) == 0);
	CHECK(event->event == type);
	struct rdma_cm_id *id = event->id;
	CHECK(rdma_ack_cm_event(event) == 0);
	return id;
}

static void make_queues(struct connection *self)
{
	self->end = make_all_but_the_qp(self->id->verbs);
	struct ibv_qp_init_attr wanted = qp_wanted_for(&self->end);
	CHECK(rdma_create_qp(self->id, self->end.pd, &wanted) == 0);
	self->end.qp = self->id->qp;
}

struct connection join(int socket, pid_t child)
{
	struct connection self = { .child = child, .socket = socket };
	struct sockaddr_in at = { .sin_family = AF_INET, .sin_addr = { htonl(INADDR_LOOPBACK) } };
	struct rdma_conn_param terms = { .responder_resources = 1, .initiator_depth = 1, .retry_count = 7, .rnr_retry_count = 7 };
	CHECK(self.events = rdma_create_event_channel());
	CHECK(rdma_create_id(self.events, &self.id, NULL, RDMA_PS_TCP) == 0);
	if (child) {
		struct rdma_cm_id *listener = self.id;
		CHECK(rdma_bind_addr(listener, (struct sockaddr *)&at) == 0 && rdma_listen(listener, 1) == 0);
		swap(socket, &(in_port_t){ rdma_get_src_port(listener) }, sizeof at.sin_port);
		self.id = expect_event(self.events, RDMA_CM_EVENT_CONNECT_REQUEST);
		make_queues(&self);
		CHECK(rdma_accept(self.id, &terms) == 0 && rdma_destroy_id(listener) == 0);
	} else {
		swap(socket, &at.sin_port, sizeof at.sin_port);
		CHECK(rdma_resolve_addr(self.id, NULL, (struct sockaddr *)&at, 2000) == 0);
		expect_event(self.events, RDMA_CM_EVENT_ADDR_RESOLVED);
		CHECK(rdma_resolve_route(self.id, 2000) == 0);
		expect_event(self.events, RDMA_CM_EVENT_ROUTE_RESOLVED);
		make_queues(&self);
		CHECK(rdma_connect(self.id, &terms) == 0);
	}
	expect_event(self.events, RDMA_CM_EVENT_ESTABLISHED);
	self.end.peer = address_of(&self.end);
	swap(socket, &self.end.peer, sizeof self.end.peer);
	return self;
}

struct connection connect_to_child(void)
{
	pid_t child;
	int socket = fork_peer(&child);
	return join(socket, child);
}

void destroy_connection(struct connection *self)
{
	self->id->qp = NULL;
	destroy_endpoint(&self->end);
	CHECK(rdma_destroy_id(self->id) == 0);
	rdma_destroy_event_channel(self->events);
}

void write_and_read_back(struct connection *self, uint32_t length)
{
	fill(&self->end, length, length);
	CHECK(post(&self->end, IBV_WR_RDMA_WRITE, length) == 0);
	expect_success(self->end.send_cq);
	memset(self->end.buffer, 0, length);
	CHECK(post(&self->end, IBV_WR_RDMA_READ, length) == 0);
	expect_success(self->end.send_cq);
	expect_filled(&self->end, length, length);
}

void outlive_peer(struct connection *self)
{
	CHECK(TEMP_FAILURE_RETRY(read(self->socket, &(char){ 0 }, 1)) == 0);
	if (self->child)
		expect_clean_exit(self->child);
}
