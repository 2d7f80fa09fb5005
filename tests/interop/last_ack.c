/* What one process has seen or been told stays true for its peer, however abruptly it then leaves. */
#include "../guest/endpoint.h"

#include <arpa/inet.h>
#include <poll.h>

enum { FLOOD = 3 };
enum leaving { EXIT, EXEC, KILL, WAYS_TO_LEAVE };
enum sign { COMPLETION, EVENT, READABLE_CHANNEL };

static _Noreturn void leave(enum leaving way)
{
	if (way == EXEC)
		execl("/bin/true", "true", NULL);
	if (way == KILL)
		kill(getpid(), SIGKILL);
	_exit(way != EXIT);
}

static void expect_left(pid_t child, enum leaving way)
{
	int status;
	CHECK(waitpid(child, &status, 0) == child && status == (way == KILL ? SIGKILL : 0));
}

/* Prompt replies are what would tempt a device to hold an ACK back for the next one. */
static void play_ping_pong(struct endpoint *self, bool serves)
{
	post_receive(self, BUFFER_SIZE);
	for (int round = 0; round < 30; round++) {
		if (serves)
			CHECK(post(self, IBV_WR_SEND, 8) == 0);
		expect_success(self->recv_cq);
		post_receive(self, BUFFER_SIZE);
		if (!serves)
			CHECK(post(self, IBV_WR_SEND, 8) == 0);
		expect_success(self->send_cq);
	}
}

static void leave_on(enum sign sign, enum leaving way, enum ibv_wr_opcode opcode, uint32_t length)
{
	pid_t child;
	int socket = fork_peer(&child);
	struct endpoint self = connect_over(socket, open_first_device());
	play_ping_pong(&self, child);
	if (sign != COMPLETION) {
		CHECK(ibv_req_notify_cq(self.recv_cq, 0) == 0);
		meet(socket);
	}
	if (!child) {
		if (sign == COMPLETION)
			expect_success(self.recv_cq);
		else if (sign == EVENT)
			CHECK(ibv_get_cq_event(self.channel, &(struct ibv_cq *){ 0 }, &(void *){ 0 }) == 0);
		else
			CHECK(poll(&(struct pollfd){ self.channel->fd, POLLIN, 0 }, 1, -1) == 1);
		leave(way);
	}
	CHECK(post(&self, opcode, length) == 0);
	expect_success(self.send_cq);
	expect_left(child, way);
	close(socket);
	destroy_endpoint(&self);
	CHECK(ibv_close_device(self.context) == 0);
}

static void leave_in_every_way(enum sign sign)
{
	for (enum leaving way = 0; way < WAYS_TO_LEAVE; way++) {
		leave_on(sign, way, IBV_WR_SEND, 8);
		leave_on(sign, way, IBV_WR_RDMA_WRITE_WITH_IMM, 100000);
	}
}

static void the_receiver_leaves_on_a_completion(void)
{
	leave_in_every_way(COMPLETION);
}

static void the_receiver_leaves_on_an_event(void)
{
	leave_in_every_way(EVENT);
	leave_in_every_way(READABLE_CHANNEL);
}

/* Posts more than any socket holds to the host that FAR_HOST names, behind a slow link. Nobody there need listen. */
static struct ibv_cq *flood_far_host(struct endpoint self)
{
	CHECK(self.send_cq = ibv_create_cq(self.context, FLOOD, NULL, NULL, 0));
	struct ibv_qp_init_attr wanted = {
		.send_cq = self.send_cq, .recv_cq = self.send_cq, .cap = { FLOOD, 1, 1, 1, 0 }, .qp_type = IBV_QPT_UC, .sq_sig_all = 1
	};
	CHECK(self.qp = ibv_create_qp(self.pd, &wanted));
	struct ibv_qp_attr attr = {
		.qp_state = IBV_QPS_INIT, .port_num = 1, .path_mtu = IBV_MTU_1024, .dest_qp_num = 0x10002,
		.ah_attr = { .is_global = 1, .grh.hop_limit = 1, .port_num = 1 },
	};
	CHECK(inet_pton(AF_INET6, getenv("FAR_HOST"), &attr.ah_attr.grh.dgid) == 1);
	CHECK(ibv_modify_qp(self.qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS) == 0);
	attr.qp_state = IBV_QPS_RTR;
	CHECK(ibv_modify_qp(self.qp, &attr, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN) == 0);
	attr.qp_state = IBV_QPS_RTS;
	CHECK(ibv_modify_qp(self.qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN) == 0);
	for (int i = 0; i < FLOOD; i++)
		CHECK(post(&self, IBV_WR_SEND, BUFFER_SIZE) == 0);
	return self.send_cq;
}

/* The test that runs this counts the packets on the link. */
static void the_sender_leaves_when_its_uc_sends_have_completed(void)
{
	struct ibv_cq *completions = flood_far_host(make_endpoint(open_first_device()));
	for (int i = 0; i < FLOOD; i++)
		expect_success(completions);
	leave(EXIT);
}

static void the_receiver_leaves_while_its_socket_is_full(void)
{
	pid_t child;
	int socket = fork_peer(&child);
	struct endpoint self = connect_over(socket, open_first_device());
	if (!child) {
		post_receive(&self, 8);
		flood_far_host(self);
		/* A UC sender first waits 100 ms for a receipt. */
		usleep(500000);
		meet(socket);
		expect_success(self.recv_cq);
		leave(EXIT);
	}
	meet(socket);
	CHECK(post(&self, IBV_WR_SEND, 8) == 0);
	expect_success(self.send_cq);
	expect_left(child, EXIT);
}

int main(int argc, char **argv)
{
	return RUN_CASE(CASE(the_receiver_leaves_on_a_completion), CASE(the_receiver_leaves_on_an_event),
			CASE(the_sender_leaves_when_its_uc_sends_have_completed),
			CASE(the_receiver_leaves_while_its_socket_is_full));
}
