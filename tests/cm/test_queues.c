/* Queue pairs and shared receive queues: the id's own, and those that the program drives. */
#include "suite.h"

static void come_and_go(struct rdma_cm_id *id)
{
	add_qp(id);
	CHECK(id->qp->pd == id->pd && id->qp->send_cq == id->send_cq && id->qp->recv_cq == id->recv_cq);
	CHECK(id->send_cq->cq_context == id && id->send_cq->channel == id->send_cq_channel && id->send_cq->cqe >= 4);
	CHECK(id->recv_cq->cq_context == id && id->recv_cq->channel == id->recv_cq_channel && id->recv_cq != id->send_cq);
	EQUAL(id->qp->state, IBV_QPS_INIT);
	struct ibv_qp_init_attr wanted = small_qp(IBV_QPT_RC);
	CHECK_MINUS_ONE(rdma_create_qp(id, NULL, &wanted), EINVAL);
	rdma_destroy_qp(id);
	CHECK(!id->qp && !id->send_cq && !id->recv_cq && !id->send_cq_channel && !id->recv_cq_channel);

	wanted.cap.max_send_sge = 1 << 20;
	CHECK(rdma_create_qp(id, NULL, &wanted) == -1 && !id->qp && !id->send_cq && !id->recv_cq);
}

/* A device may open something once, and closes some things in its own time. A leak grows with each round. */
TEST(a_queue_pair_comes_with_completion_queues_and_takes_them_along)
{
	enum { ROUNDS = 10 };
	struct rdma_cm_id *id = bound(own_ipv4, RDMA_PS_TCP);
	add_qp(bound(own_ipv4, RDMA_PS_TCP));
	int descriptors = count_entries("/proc/self/fd");
	for (int round = 0; round < ROUNDS; round++)
		come_and_go(id);
	AWAIT(count_entries("/proc/self/fd") < descriptors + ROUNDS / 2);
}

TEST(a_queue_pair_takes_the_callers_domain_and_queues)
{
	struct pair pair = prepare_pair(own_ipv4, own_ipv4);
	request(&pair, NULL);
	struct ibv_cq *cq = ibv_create_cq(pair.server->verbs, 8, NULL, NULL, 0);
	struct ibv_qp_init_attr_ex wanted = {
		.send_cq = cq, .recv_cq = cq, .cap = { 4, 4, 1, 1, 0 }, .qp_type = IBV_QPT_RC,
		.comp_mask = IBV_QP_INIT_ATTR_PD, .pd = ibv_alloc_pd(pair.server->verbs),
	};
	CHECK(rdma_create_qp_ex(pair.server, &wanted) == 0);
	CHECK(pair.server->pd == wanted.pd && !pair.server->send_cq && !pair.server->recv_cq_channel);
	grant(&pair, NULL);
	converse(pair.client->qp, pair.server->qp);
	rdma_destroy_qp(pair.server);
	CHECK(ibv_destroy_cq(cq) == 0 && ibv_dealloc_pd(wanted.pd) == 0);
}

TEST(a_queue_pair_receives_through_the_ids_shared_queue)
{
	struct pair pair = prepare_pair(own_ipv4, own_ipv4);
	request(&pair, NULL);
	CHECK(rdma_create_srq(pair.server, NULL, &(struct ibv_srq_init_attr){ .attr = { 4, 1, 0 } }) == 0);
	grant(&pair, NULL);
	CHECK(pair.server->srq && pair.server->qp->srq == pair.server->srq && pair.server->srq->pd == pair.server->pd);
	EQUAL(pair.reply.event.param.conn.srq, !is_iwarp());
	converse(pair.client->qp, pair.server->qp);
	rdma_destroy_qp(pair.server);
	rdma_destroy_srq(pair.server);
	CHECK(!pair.server->srq);
}

TEST(a_queue_pair_stored_in_the_id_is_driven)
{
	struct pair pair = prepare_pair(own_ipv4, own_ipv4);
	request(&pair, NULL);
	pair.server->qp = external_qp(pair.server);
	move_external_qp(pair.server, pair.server->qp, IBV_QPS_INIT);
	grant(&pair, NULL);
	converse(pair.client->qp, pair.server->qp);
}

static void make_ready(struct rdma_cm_id *id, struct ibv_qp *qp)
{
	for (enum ibv_qp_state state = IBV_QPS_INIT; state <= IBV_QPS_RTS; state++)
		move_external_qp(id, qp, state);
}

TEST(the_program_drives_both_queue_pairs)
{
	struct pair pair = { .listener = listening(own_ipv4, RDMA_PS_TCP) };
	pair.client = routed(own_ipv4, rdma_get_src_port(pair.listener), RDMA_PS_TCP);
	struct ibv_qp *client = external_qp(pair.client);
	move_external_qp(pair.client, client, IBV_QPS_INIT);
	request(&pair, &(struct rdma_conn_param){ .qp_num = client->qp_num, .retry_count = 7, .rnr_retry_count = 7 });

	struct ibv_qp *server = external_qp(pair.server);
	make_ready(pair.server, server);
	CHECK(rdma_accept(pair.server, &(struct rdma_conn_param){ .qp_num = server->qp_num, .rnr_retry_count = 7 }) == 0);
	/* On iWARP the handshake itself readies the queue pair. */
	if (is_iwarp()) {
		EXPECT(pair.client->channel, ESTABLISHED);
	} else {
		EQUAL(EXPECT(pair.client->channel, CONNECT_RESPONSE).event.param.conn.qp_num, server->qp_num);
		make_ready(pair.client, client);
		CHECK(!is_readable(pair.server->channel->fd, 0));
		CHECK(rdma_establish(pair.client) == 0);
	}
	EXPECT(pair.server->channel, ESTABLISHED);
	converse(client, server);
	CHECK(!pair.client->qp && !pair.server->qp && rdma_disconnect(pair.client) == 0);
	EXPECT(pair.server->channel, DISCONNECTED);
}

TEST(notify_establishes_before_the_last_message)
{
	if (is_iwarp())
		skip("the handshake has two messages");
	struct pair pair = { .listener = listening(own_ipv4, RDMA_PS_TCP) };
	pair.client = routed(own_ipv4, rdma_get_src_port(pair.listener), RDMA_PS_TCP);
	request(&pair, &(struct rdma_conn_param){ .qp_num = external_qp(pair.client)->qp_num });
	add_qp(pair.server);
	CHECK(rdma_accept(pair.server, NULL) == 0);
	EXPECT(pair.client->channel, CONNECT_RESPONSE);
	CHECK(rdma_notify(pair.server, IBV_EVENT_COMM_EST) == 0);
	EXPECT(pair.server->channel, ESTABLISHED);
}

TEST(a_peer_without_ece_offers_nothing)
{
	struct pair pair = prepare_pair(own_ipv4, own_ipv4);
	struct ibv_ece ece = { .vendor_id = 1, .options = 1 };
	CHECK_MINUS_ONE(rdma_set_local_ece(pair.client, &ece), EINVAL);
	request(&pair, NULL);
	CHECK(rdma_set_local_ece(pair.server, &ece) == 0);
	CHECK(rdma_get_remote_ece(pair.server, &ece) == 0 && !ece.vendor_id && !ece.options);
	CHECK_MINUS_ONE(rdma_set_local_ece(pair.server, &ece), EINVAL);
	CHECK(rdma_reject_ece(pair.server, NULL, 0) == 0);
	EXPECT(pair.client->channel, REJECTED);
}
