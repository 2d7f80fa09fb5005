/* See endpoint.h. */
#include "endpoint.h"

#include <dirent.h>
#include <sys/socket.h>

void fail(const char *file, int line, const char *claim)
{
	fprintf(stderr, "%s:%d: %s does not hold (errno: %m)\n", file, line, claim);
	_exit(1);
}

int run_case(int argc, char **argv, const struct test_case *cases)
{
	CHECK(argc == 2);
	while (cases->name && strcmp(cases->name, argv[1]) != 0)
		cases++;
	CHECK(cases->name);
	cases->run();
	return 0;
}

struct ibv_context *open_first_device(void)
{
	struct ibv_device **list = ibv_get_device_list(NULL);
	CHECK(list && list[0]);
	struct ibv_context *context = ibv_open_device(list[0]);
	CHECK(context);
	ibv_free_device_list(list);
	return context;
}

struct endpoint make_all_but_the_qp(struct ibv_context *context)
{
	struct endpoint self = { .context = context };
	CHECK(self.pd = ibv_alloc_pd(context));
	CHECK(self.channel = ibv_create_comp_channel(context));
	CHECK(self.send_cq = ibv_create_cq(context, QUEUE_DEPTH, NULL, NULL, 0));
	CHECK(self.recv_cq = ibv_create_cq(context, QUEUE_DEPTH, NULL, self.channel, 0));
	CHECK(self.buffer = malloc(BUFFER_SIZE));
	CHECK(self.mr = ibv_reg_mr(self.pd, self.buffer, BUFFER_SIZE, ALL_ACCESS));
	return self;
}

struct ibv_qp_init_attr qp_wanted_for(const struct endpoint *self)
{
	return (struct ibv_qp_init_attr){
		.send_cq = self->send_cq,
		.recv_cq = self->recv_cq,
		.cap = { QUEUE_DEPTH, QUEUE_DEPTH, 1, 1, 0 },
		.qp_type = IBV_QPT_RC,
		.sq_sig_all = 1,
	};
}

struct endpoint make_endpoint(struct ibv_context *context)
{
	struct endpoint self = make_all_but_the_qp(context);
	struct ibv_qp_init_attr wanted = qp_wanted_for(&self);
	CHECK(self.qp = ibv_create_qp(self.pd, &wanted));
	return self;
}

void destroy_endpoint(struct endpoint *self)
{
	CHECK(ibv_destroy_qp(self->qp) == 0);
	CHECK(ibv_dereg_mr(self->mr) == 0);
	CHECK(ibv_destroy_cq(self->send_cq) == 0);
	CHECK(ibv_destroy_cq(self->recv_cq) == 0);
	CHECK(ibv_destroy_comp_channel(self->channel) == 0);
	CHECK(ibv_dealloc_pd(self->pd) == 0);
	free(self->buffer);
}

struct address address_of(const struct endpoint *self)
{
	struct ibv_port_attr port;
	CHECK(ibv_query_port(self->context, 1, &port) == 0);
	struct address address = {
		.buffer = (uintptr_t)self->buffer, .qp_num = self->qp->qp_num, .rkey = self->mr->rkey, .lid = port.lid
	};
	CHECK(ibv_query_gid(self->context, 1, 0, &address.gid) == 0);
	return address;
}

void connect_to(struct endpoint *self, struct address peer)
{
	struct ibv_qp_attr attr = {
		.qp_state = IBV_QPS_INIT,
		.port_num = 1,
		.qp_access_flags = ALL_ACCESS,
		.path_mtu = IBV_MTU_1024,
		.dest_qp_num = peer.qp_num,
		.ah_attr = { .is_global = 1, .grh = { .dgid = peer.gid, .hop_limit = 1 }, .dlid = peer.lid, .port_num = 1 },
		.max_rd_atomic = 1,
		.max_dest_rd_atomic = 1,
		.min_rnr_timer = 1,
		.timeout = 17,
		.retry_cnt = 7,
		.rnr_retry = 7,
	};
	CHECK(ibv_modify_qp(self->qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS) == 0);
	attr.qp_state = IBV_QPS_RTR;
	CHECK(ibv_modify_qp(self->qp, &attr, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
					     IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER) == 0);
	attr.qp_state = IBV_QPS_RTS;
	CHECK(ibv_modify_qp(self->qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
					     IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC) == 0);
	self->peer = peer;
}

void make_pair(struct ibv_context *context, struct endpoint *a, struct endpoint *b)
{
	*a = make_endpoint(context);
	*b = make_endpoint(context);
	connect_to(a, address_of(b));
	connect_to(b, address_of(a));
}

int fork_peer(pid_t *child)
{
	int sockets[2];
	CHECK(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, sockets) == 0);
	CHECK((*child = fork()) >= 0);
	close(sockets[*child != 0]);
	return sockets[*child == 0];
}

void swap(int socket, void *bytes, ssize_t length)
{
	CHECK(TEMP_FAILURE_RETRY(write(socket, bytes, length)) == length);
	CHECK(TEMP_FAILURE_RETRY(read(socket, bytes, length)) == length);
}

void meet(int socket)
{
	swap(socket, &(char){ 0 }, 1);
}

struct endpoint connect_over(int socket, struct ibv_context *context)
{
	struct endpoint self = make_endpoint(context);
	struct address address = address_of(&self);
	swap(socket, &address, sizeof address);
	connect_to(&self, address);
	meet(socket);
	return self;
}

void expect_clean_exit(pid_t child)
{
	int status;
	CHECK(TEMP_FAILURE_RETRY(waitpid(child, &status, 0)) == child && status == 0);
}

void post_receive(struct endpoint *self, uint32_t length)
{
	struct ibv_sge sge = { (uintptr_t)self->buffer, length, self->mr->lkey };
	struct ibv_recv_wr request = { .sg_list = &sge, .num_sge = 1 }, *bad;
	CHECK(ibv_post_recv(self->qp, &request, &bad) == 0);
}

int post(struct endpoint *self, enum ibv_wr_opcode opcode, uint32_t length)
{
	struct ibv_sge sge = { (uintptr_t)self->buffer, length, self->mr->lkey };
	struct ibv_send_wr request = {
		.sg_list = &sge, .num_sge = 1, .opcode = opcode, .wr.rdma = { self->peer.buffer, self->peer.rkey }
	}, *bad;
	return ibv_post_send(self->qp, &request, &bad);
}

struct ibv_wc next_completion(struct ibv_cq *cq)
{
	struct ibv_wc completion;
	int found;
	while ((found = ibv_poll_cq(cq, 1, &completion)) == 0)
		;
	CHECK(found == 1);
	return completion;
}

void expect_success(struct ibv_cq *cq)
{
	CHECK(next_completion(cq).status == IBV_WC_SUCCESS);
}

static unsigned char pattern(uint32_t offset, unsigned seed)
{
	return (offset + seed) % 251;
}

void fill(struct endpoint *self, uint32_t length, unsigned seed)
{
	for (uint32_t offset = 0; offset < length; offset++)
		self->buffer[offset] = pattern(offset, seed);
}

void expect_filled(const struct endpoint *self, uint32_t length, unsigned seed)
{
	for (uint32_t offset = 0; offset < length; offset++)
		CHECK(self->buffer[offset] == pattern(offset, seed));
}

void carry(struct endpoint *from, struct endpoint *to)
{
	static unsigned seed;
	const uint32_t length = 3000;
	fill(from, length, ++seed);
	post_receive(to, length);
	CHECK(post(from, IBV_WR_SEND, length) == 0);
	expect_success(to->recv_cq);
	expect_success(from->send_cq);
	expect_filled(to, length, seed);
}

void expect_working(struct ibv_context *context)
{
	struct endpoint a, b;
	make_pair(context, &a, &b);
	carry(&a, &b);
	destroy_endpoint(&a);
	destroy_endpoint(&b);
}

int count_entries(const char *path)
{
	DIR *dir = opendir(path);
	CHECK(dir);
	int count = 0;
	for (struct dirent *entry; (entry = readdir(dir));)
		count += entry->d_name[0] != '.';
	closedir(dir);
	return count;
}
