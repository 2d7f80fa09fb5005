/* The C boundary itself: bad pointers, sized structures, ownership, and the extended calls. */
#include "endpoint.h"

#include <malloc.h>
#include <stdatomic.h>

static void null_arguments_are_einval(void)
{
	struct endpoint self = make_endpoint(open_first_device());
	CHECK_NULL(ibv_open_device(NULL), EINVAL);
	CHECK_NULL(ibv_alloc_pd(NULL), EINVAL);
	CHECK_NULL(ibv_reg_mr(NULL, self.buffer, 1, 0), EINVAL);
	CHECK_NULL(ibv_create_cq(NULL, 1, NULL, NULL, 0), EINVAL);
	CHECK_NULL(ibv_create_cq(self.context, -1, NULL, NULL, 0), EINVAL);
	CHECK_NULL(ibv_create_cq(self.context, 1, NULL, NULL, self.context->num_comp_vectors), EINVAL);
	CHECK_NULL(ibv_create_qp(self.pd, NULL), EINVAL);
	CHECK_NULL(ibv_create_qp(self.pd, &(struct ibv_qp_init_attr){ .qp_type = IBV_QPT_RC }), EINVAL);
	CHECK_NULL(ibv_create_srq(self.pd, NULL), EINVAL);
	CHECK_NULL(ibv_create_ah(self.pd, NULL), EINVAL);
	CHECK(ibv_dealloc_pd(NULL) == EINVAL && ibv_dereg_mr(NULL) == EINVAL && ibv_destroy_cq(NULL) == EINVAL);
	CHECK(ibv_destroy_qp(NULL) == EINVAL && ibv_destroy_srq(NULL) == EINVAL && ibv_destroy_ah(NULL) == EINVAL);
	CHECK(ibv_modify_qp(self.qp, NULL, IBV_QP_STATE) == EINVAL && ibv_query_device(self.context, NULL) == EINVAL);
	CHECK_MINUS_ONE(ibv_query_gid(self.context, 1, 0, NULL), EINVAL);
	CHECK_MINUS_ONE(ibv_get_cq_event(self.channel, NULL, NULL), EINVAL);
	CHECK_MINUS_ONE(ibv_get_async_event(self.context, NULL), EINVAL);
	CHECK_MINUS_ONE(ibv_close_device(NULL), EINVAL);
	CHECK(ibv_poll_cq(self.send_cq, 1, NULL) == -EINVAL);
	ibv_free_device_list(NULL);

	connect_to(&self, address_of(&self));
	struct ibv_send_wr send = { .opcode = IBV_WR_SEND, .num_sge = 1 }, *bad_send;
	struct ibv_recv_wr receive = { .num_sge = -1 }, *bad_receive;
	CHECK(ibv_post_send(self.qp, &send, &bad_send) == EINVAL && bad_send == &send);
	CHECK(ibv_post_recv(self.qp, &receive, &bad_receive) == EINVAL && bad_receive == &receive);
	send = (struct ibv_send_wr){ .opcode = IBV_WR_BIND_MW };
	CHECK(ibv_post_send(self.qp, &send, NULL) == EINVAL);
}

static void unsupported_verbs_are_eopnotsupp(void)
{
	struct endpoint self = make_endpoint(open_first_device());
	struct ibv_qp_init_attr raw = { .send_cq = self.send_cq, .recv_cq = self.recv_cq, .qp_type = IBV_QPT_RAW_PACKET };
	struct ibv_cq_init_attr_ex tagged = { .cqe = 1, .wc_flags = IBV_WC_EX_WITH_FLOW_TAG };
	struct ibv_ece ece;
	CHECK_NULL(ibv_create_qp(self.pd, &raw), EOPNOTSUPP);
	CHECK_NULL(ibv_create_cq_ex(self.context, &tagged), EOPNOTSUPP);
	CHECK_NULL(ibv_reg_dmabuf_mr(self.pd, 0, 1, 0, -1, 0), EOPNOTSUPP);
	CHECK_NULL(ibv_import_pd(self.context, self.pd->handle), EOPNOTSUPP);
	CHECK_NULL(ibv_create_flow(self.qp, &(struct ibv_flow_attr){ 0 }), EOPNOTSUPP);
	CHECK(ibv_query_ece(self.qp, &ece) == EOPNOTSUPP);
	CHECK(ibv_qp_to_qp_ex(self.qp) == NULL);
	CHECK(ibv_fork_init() == 0 && ibv_is_fork_initialized() == IBV_FORK_UNNEEDED);
}

static void queries_write_no_further_than_the_callers_struct(void)
{
	struct ibv_context *context = open_first_device();
	union {
		struct ibv_port_attr port;
		struct ibv_device_attr_ex device;
		unsigned char bytes[1024];
	} out;
	memset(&out, 0xaa, sizeof out);
	CHECK((ibv_query_port)(context, 1, (void *)&out) == 0 && out.port.state == IBV_PORT_ACTIVE && out.bytes[48] == 0xaa);
	CHECK(ibv_query_port(context, 1, &out.port) == 0 && out.bytes[sizeof out.port] == 0xaa);
	CHECK(ibv_query_port(context, 2, &out.port) == EINVAL);
	size_t oldest = offsetof(struct ibv_device_attr_ex, odp_caps);
	CHECK(verbs_get_ctx(context)->query_device_ex(context, NULL, &out.device, oldest) == 0 && out.bytes[oldest] == 0xaa);
	CHECK(verbs_get_ctx(context)->query_device_ex(context, NULL, &out.device, sizeof out) == 0);
	CHECK(out.device.orig_attr.node_guid == ibv_get_device_guid(context->device) && out.bytes[sizeof out - 1] == 0);

	struct ibv_gid_entry entry, table[64];
	union ibv_gid gid;
	__be16 pkey;
	CHECK(ibv_query_gid(context, 1, 0, &gid) == 0 && ibv_query_gid_ex(context, 1, 0, &entry, 0) == 0);
	CHECK(ibv_query_gid_table(context, table, 64, 0) > 0 && ibv_query_gid_table(context, table, 0, 0) == -EINVAL);
	CHECK(memcmp(&gid, &entry.gid, sizeof gid) == 0 && memcmp(&entry, table, sizeof entry) == 0);
	CHECK(ibv_query_pkey(context, 1, 0, &pkey) == 0 && ibv_get_pkey_index(context, 1, pkey) == 0);
}

static void open_use_and_close(void)
{
	struct endpoint a, b;
	make_pair(open_first_device(), &a, &b);
	carry(&a, &b);
	CHECK(ibv_alloc_mw(a.pd, IBV_MW_TYPE_1));
	CHECK(ibv_create_srq(a.pd, &(struct ibv_srq_init_attr){ .attr = { 64, 1, 0 } }));
	CHECK(ibv_close_device(a.context) == 0);
	free(a.buffer);
	free(b.buffer);
}

static void closing_a_context_frees_what_it_owns(void)
{
	struct endpoint a, b;
	make_pair(open_first_device(), &a, &b);
	for (int round = 0; round < 20; round++)
		open_use_and_close();
	int descriptors = count_entries("/proc/self/fd");
	size_t heap = mallinfo2().uordblks;
	for (int round = 0; round < 200; round++)
		open_use_and_close();
	CHECK(count_entries("/proc/self/fd") == descriptors);
	CHECK(mallinfo2().uordblks < heap + 20000);
	carry(&a, &b);
}

static void objects_of_two_contexts_do_not_mix(void)
{
	struct endpoint a = make_endpoint(open_first_device()), b = make_endpoint(open_first_device());
	struct ibv_qp_init_attr mixed = { .send_cq = a.send_cq, .recv_cq = b.recv_cq, .qp_type = IBV_QPT_RC };
	CHECK_NULL(ibv_create_qp(a.pd, &mixed), EINVAL);
	CHECK_NULL(ibv_create_cq(a.context, 1, NULL, b.channel, 0), EINVAL);
	connect_to(&a, address_of(&b));
	connect_to(&b, address_of(&a));
	carry(&a, &b);
}

static atomic_bool is_acknowledged;

static void *acknowledge_later(void *cq)
{
	usleep(100000);
	is_acknowledged = true;
	ibv_ack_cq_events(cq, 1);
	return NULL;
}

static void destruction_waits_for_acknowledgement(void)
{
	struct endpoint a, b;
	make_pair(open_first_device(), &a, &b);
	/* Of two events, one is taken; the other must go with its CQ. */
	for (int event = 0; event < 2; event++) {
		CHECK(ibv_req_notify_cq(b.recv_cq, 0) == 0);
		carry(&a, &b);
	}
	struct ibv_cq *cq;
	void *cq_context;
	pthread_t thread;
	CHECK(ibv_get_cq_event(b.channel, &cq, &cq_context) == 0 && cq == b.recv_cq);
	CHECK(ibv_destroy_cq(cq) == EBUSY && ibv_destroy_comp_channel(b.channel) == EBUSY);
	CHECK(ibv_destroy_qp(b.qp) == 0);
	CHECK(pthread_create(&thread, NULL, acknowledge_later, cq) == 0);
	CHECK(ibv_destroy_cq(cq) == 0 && is_acknowledged);
	CHECK(fcntl(b.channel->fd, F_SETFL, O_NONBLOCK) == 0);
	CHECK_MINUS_ONE(ibv_get_cq_event(b.channel, &cq, &cq_context), EAGAIN);
}

/* Makes `self` an extended QP that is connected to itself, and reports to one extended CQ. */
static struct ibv_qp_ex *make_extended(struct endpoint *self, struct ibv_cq_ex **cq)
{
	*self = make_endpoint(open_first_device());
	struct ibv_cq_init_attr_ex queue = { .cqe = 2 * QUEUE_DEPTH, .wc_flags = IBV_WC_STANDARD_FLAGS };
	CHECK(*cq = ibv_create_cq_ex(self->context, &queue));
	self->send_cq = ibv_cq_ex_to_cq(*cq);
	struct ibv_qp_init_attr_ex wanted = {
		.send_cq = self->send_cq,
		.recv_cq = self->recv_cq,
		.cap = { QUEUE_DEPTH, QUEUE_DEPTH, 2, 1, 64 },
		.qp_type = IBV_QPT_RC,
		.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
		.pd = self->pd,
		.send_ops_flags = IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_READ | IBV_QP_EX_WITH_SEND_WITH_IMM,
	};
	CHECK(self->qp = ibv_create_qp_ex(self->context, &wanted));
	connect_to(self, address_of(self));
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(self->qp);
	qp->wr_flags = IBV_SEND_SIGNALED;
	return qp;
}

static void extended_calls_carry_data(void)
{
	struct endpoint self;
	struct ibv_cq_ex *cq;
	struct ibv_qp_ex *qp = make_extended(&self, &cq);
	struct ibv_poll_cq_attr plain = { 0 };
	uint64_t base = self.peer.buffer;
	uint32_t lkey = self.mr->lkey;
	CHECK(ibv_start_poll(cq, &plain) == ENOENT);
	post_receive(&self, 6);

	char text[] = "abcdef";
	ibv_wr_start(qp);
	qp->wr_id = 0;
	ibv_wr_rdma_write(qp, self.peer.rkey, base + 100);
	ibv_wr_set_inline_data_list(qp, 2, (struct ibv_data_buf[]){ { text + 3, 3 }, { text, 3 } });
	memset(text, 0, sizeof text);
	qp->wr_id = 1;
	ibv_wr_rdma_read(qp, self.peer.rkey, base + 100);
	ibv_wr_set_sge(qp, lkey, base + 200, 6);
	qp->wr_id = 2;
	qp->wr_flags |= IBV_SEND_FENCE;
	ibv_wr_send_imm(qp, 0x01020304);
	ibv_wr_set_sge_list(qp, 2, (struct ibv_sge[]){ { base + 203, 3, lkey }, { base + 200, 3, lkey } });
	CHECK(ibv_wr_complete(qp) == 0);

	struct ibv_wc received = next_completion(self.recv_cq);
	CHECK(received.status == IBV_WC_SUCCESS && received.imm_data == 0x01020304 && memcmp(self.buffer, "abcdef", 6) == 0);
	const enum ibv_wc_opcode opcodes[] = { IBV_WC_RDMA_WRITE, IBV_WC_RDMA_READ, IBV_WC_SEND };
	for (uint64_t id = 0; id < 3;) {
		if (ibv_start_poll(cq, &plain) == ENOENT)
			continue;
		do {
			CHECK(cq->status == IBV_WC_SUCCESS && cq->wr_id == id && ibv_wc_read_opcode(cq) == opcodes[id]);
			CHECK(ibv_wc_read_qp_num(cq) == self.qp->qp_num && (id != 1 || ibv_wc_read_byte_len(cq) == 6));
			id++;
		} while (ibv_next_poll(cq) == 0);
		ibv_end_poll(cq);
	}
}

static void start_writes(struct ibv_qp_ex *qp, struct endpoint *self, int count)
{
	ibv_wr_start(qp);
	qp->wr_id++;
	while (count--) {
		ibv_wr_rdma_write(qp, self->peer.rkey, self->peer.buffer);
		ibv_wr_set_inline_data(qp, "x", 1);
	}
}

static void a_bad_batch_posts_nothing(void)
{
	struct endpoint self;
	struct ibv_cq_ex *cq;
	struct ibv_qp_ex *qp = make_extended(&self, &cq);
	struct ibv_qp_attr attr;
	struct ibv_qp_init_attr granted;
	CHECK(ibv_query_qp(self.qp, &attr, IBV_QP_CAP, &granted) == 0);

	start_writes(qp, &self, 1);
	ibv_wr_abort(qp);
	start_writes(qp, &self, granted.cap.max_send_wr + 1);
	CHECK(ibv_wr_complete(qp) == ENOMEM);
	start_writes(qp, &self, 1);
	ibv_wr_rdma_write(qp, self.peer.rkey, self.peer.buffer);
	ibv_wr_set_inline_data(qp, self.buffer, granted.cap.max_inline_data + 1);
	CHECK(ibv_wr_complete(qp) != 0);
	start_writes(qp, &self, 1);
	ibv_wr_local_inv(qp, 0);
	CHECK(ibv_wr_complete(qp) != 0);

	/* The second batch finds room for all but one of its requests. */
	start_writes(qp, &self, 1);
	uint64_t posted = qp->wr_id;
	CHECK(ibv_wr_complete(qp) == 0);
	start_writes(qp, &self, granted.cap.max_send_wr);
	CHECK(ibv_wr_complete(qp) == ENOMEM);
	CHECK(next_completion(self.send_cq).wr_id == posted);
	start_writes(qp, &self, 1);
	CHECK(ibv_wr_complete(qp) == 0 && next_completion(self.send_cq).wr_id == qp->wr_id);
}

int main(int argc, char **argv)
{
	return RUN_CASE(CASE(null_arguments_are_einval), CASE(unsupported_verbs_are_eopnotsupp),
			CASE(queries_write_no_further_than_the_callers_struct), CASE(closing_a_context_frees_what_it_owns),
			CASE(objects_of_two_contexts_do_not_mix), CASE(destruction_waits_for_acknowledgement),
			CASE(extended_calls_carry_data), CASE(a_bad_batch_posts_nothing));
}
