/* What real sockets add to the protocol: full buffers, junk, and processes that exit. */
#include "../guest/endpoint.h"

#include <netinet/in.h>

enum { SENDERS = 8, ROUNDS = 8, MANY = 10000 };

static void transfer(struct endpoint *self, enum ibv_wr_opcode opcode)
{
	for (int i = 0; i < ROUNDS; i++)
		CHECK(post(self, opcode, BUFFER_SIZE) == 0);
	for (int i = 0; i < ROUNDS; i++)
		expect_success(self->send_cq);
}

/* Eight children write to us at once, or we read from them all at once: 262,144 packets of data. */
static void converge(enum ibv_wr_opcode opcode)
{
	struct ibv_context *context = open_first_device();
	struct endpoint ends[SENDERS];
	pid_t children[SENDERS];
	int sockets[SENDERS];
	for (int i = 0; i < SENDERS; i++) {
		sockets[i] = fork_peer(&children[i]);
		ends[i] = connect_over(sockets[i], children[i] ? context : open_first_device());
		if (children[i])
			continue;
		fill(&ends[i], BUFFER_SIZE, i);
		meet(sockets[i]);
		if (opcode == IBV_WR_RDMA_WRITE)
			transfer(&ends[i], opcode);
		meet(sockets[i]);
		destroy_endpoint(&ends[i]);
		exit(0);
	}
	for (int i = 0; i < SENDERS; i++)
		meet(sockets[i]);
	for (int i = 0; opcode == IBV_WR_RDMA_READ && i < SENDERS * ROUNDS; i++)
		CHECK(post(&ends[i % SENDERS], opcode, BUFFER_SIZE) == 0);
	for (int i = 0; opcode == IBV_WR_RDMA_READ && i < SENDERS * ROUNDS; i++)
		expect_success(ends[i % SENDERS].send_cq);
	for (int i = 0; i < SENDERS; i++) {
		meet(sockets[i]);
		expect_clean_exit(children[i]);
		expect_filled(&ends[i], BUFFER_SIZE, i);
		destroy_endpoint(&ends[i]);
	}
}

static void eight_write_to_one(void)
{
	converge(IBV_WR_RDMA_WRITE);
}

static void one_reads_from_eight(void)
{
	converge(IBV_WR_RDMA_READ);
}

static void ten_thousand_queue_pairs_send_at_once(void)
{
	static struct endpoint ends[MANY];
	struct endpoint all = make_endpoint(open_first_device());
	CHECK(all.send_cq = ibv_create_cq(all.context, MANY, NULL, NULL, 0));
	struct ibv_qp_init_attr wanted = {
		.send_cq = all.send_cq, .recv_cq = all.send_cq, .cap = { 1, 1, 1, 1, 0 }, .qp_type = IBV_QPT_RC, .sq_sig_all = 1
	};
	enum { PIECE = BUFFER_SIZE / 2 / MANY };
	for (int i = 0; i < MANY; i++) {
		ends[i] = all;
		ends[i].buffer += i * PIECE;
		CHECK(ends[i].qp = ibv_create_qp(all.pd, &wanted));
	}
	for (int i = 0; i < MANY; i++) {
		connect_to(&ends[i], address_of(&ends[i ^ 1]));
		ends[i].peer.buffer = (uintptr_t)ends[i].buffer + BUFFER_SIZE / 2;
		fill(&ends[i], PIECE, i);
	}
	for (int i = 0; i < MANY; i++)
		CHECK(post(&ends[i], IBV_WR_RDMA_WRITE, PIECE) == 0);
	for (int i = 0; i < MANY; i++)
		expect_success(all.send_cq);
	CHECK(memcmp(all.buffer, all.buffer + BUFFER_SIZE / 2, MANY * PIECE) == 0);
}

static long resident_pages(void)
{
	long pages;
	FILE *file = fopen("/proc/self/statm", "r");
	CHECK(file && fscanf(file, "%*d %ld", &pages) == 1);
	fclose(file);
	return pages;
}

/* Random datagrams of every size, half of them for a live queue pair, between real messages. */
static void junk_is_dropped(void)
{
	static unsigned char junk[65507];
	struct endpoint a, b;
	make_pair(open_first_device(), &a, &b);
	struct sockaddr_in port = { AF_INET, htons(atoi(getenv("NICLESS_UDP_PORT"))), { htonl(INADDR_LOOPBACK) }, { 0 } };
	int stranger = socket(AF_INET, SOCK_DGRAM, 0);
	long settled = 0;
	memset(b.buffer, 0x5a, BUFFER_SIZE);
	for (int i = 0; i < 20000; i++) {
		for (int k = 0; k < 64; k++)
			junk[k] = rand();
		if (i % 2)
			memcpy(junk + 2, (uint8_t[]){ 0xff, 0xff, 0, b.qp->qp_num >> 16, b.qp->qp_num >> 8, b.qp->qp_num }, 6);
		ssize_t length = i % 100 == 0 ? (ssize_t)sizeof junk : i % 3 ? rand() % 64 : rand() % 5000;
		CHECK(sendto(stranger, junk, length, 0, (void *)&port, sizeof port) == length);
		if (i % 50 == 0)
			carry(&a, &b);
		if (i == 2000)
			settled = resident_pages();
	}
	CHECK(resident_pages() < settled + 128);
	for (int offset = 4096; offset < BUFFER_SIZE; offset++)
		CHECK(b.buffer[offset] == 0x5a);
	destroy_endpoint(&a);
	destroy_endpoint(&b);
}

/* The child has always replied at once, but its last ACK has no reply to leave with. */
static void leave_after_ping_pong(bool exits)
{
	pid_t child;
	int socket = fork_peer(&child);
	struct endpoint self = connect_over(socket, open_first_device());
	post_receive(&self, 8);
	for (int round = 0; round < 200; round++) {
		if (child)
			CHECK(post(&self, IBV_WR_SEND, 8) == 0);
		expect_success(self.recv_cq);
		post_receive(&self, 8);
		if (!child)
			CHECK(post(&self, IBV_WR_SEND, 8) == 0);
		expect_success(self.send_cq);
	}
	if (!child) {
		expect_success(self.recv_cq);
		if (!exits)
			meet(socket);
		exit(0);
	}
	CHECK(post(&self, IBV_WR_SEND, 8) == 0);
	expect_success(self.send_cq);
	if (!exits)
		meet(socket);
	expect_clean_exit(child);
}

static void the_last_ack_leaves_at_exit(void)
{
	for (int i = 0; i < 5; i++)
		leave_after_ping_pong(true);
}

static void the_last_ack_leaves_while_the_program_sleeps(void)
{
	leave_after_ping_pong(false);
}

int main(int argc, char **argv)
{
	return RUN_CASE(CASE(eight_write_to_one), CASE(one_reads_from_eight), CASE(ten_thousand_queue_pairs_send_at_once),
			CASE(junk_is_dropped), CASE(the_last_ack_leaves_at_exit),
			CASE(the_last_ack_leaves_while_the_program_sleeps));
}
