/* TID READ on real sockets. Each case checks the data; the test that runs it checks the counters. */
#include "../guest/endpoint.h"

#include <netinet/in.h>
#include <sys/mman.h>

enum { PAGE = 4096, SEGMENT = 256 << 10, SHORTEST = SEGMENT + PAGE, MIB = 1 << 20, BLANK = 0xa5, MANY = 200 };

struct piece {
	uint32_t offset, length;
};

/* Blank memory between two pages that nothing may touch. */
static struct ibv_mr *new_sink(struct ibv_pd *pd, size_t size)
{
	unsigned char *mapping = mmap(NULL, size + 2 * PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	CHECK(mapping != MAP_FAILED && mprotect(mapping + PAGE, size, PROT_READ | PROT_WRITE) == 0);
	struct ibv_mr *sink = ibv_reg_mr(pd, memset(mapping + PAGE, BLANK, size), size, IBV_ACCESS_LOCAL_WRITE);
	CHECK(sink);
	return sink;
}

static void expect_blank(const unsigned char *bytes, size_t size)
{
	CHECK(bytes[0] == BLANK && memcmp(bytes, bytes + 1, size - 1) == 0);
}

/* Gives `self` another queue pair, which takes two SGEs, on the same completion queue. */
static struct endpoint with_new_qp(struct endpoint self)
{
	struct ibv_qp_init_attr wanted = {
		.send_cq = self.send_cq, .recv_cq = self.send_cq, .cap = { 4, 1, 2, 1, 0 }, .qp_type = IBV_QPT_RC, .sq_sig_all = 1
	};
	CHECK(self.qp = ibv_create_qp(self.pd, &wanted));
	return self;
}

/* Both buffers hold the pattern, so that ours says what a READ of the peer's must bring. */
static struct endpoint patterned_endpoint(void)
{
	struct endpoint self = make_endpoint(open_first_device());
	fill(&self, BUFFER_SIZE, 1);
	return self;
}

/* Connects to a child that serves READs until we exit. */
static struct endpoint connect_to_child(void)
{
	pid_t child;
	int socket = fork_peer(&child);
	struct endpoint self = with_new_qp(patterned_endpoint());
	struct address address = address_of(&self);
	CHECK(write(socket, &address, sizeof address) == sizeof address);
	CHECK(read(socket, &address, sizeof address) == sizeof address);
	connect_to(&self, address);
	meet(socket);
	if (!child)
		exit(read(socket, &address, 1) != 0);
	return self;
}

/* Connects two new queue pairs of this process, and returns one. */
static struct endpoint loop_back(struct endpoint self, struct ibv_qp **other)
{
	struct endpoint near = with_new_qp(self), far = with_new_qp(self);
	connect_to(&near, address_of(&far));
	connect_to(&far, address_of(&near));
	if (other)
		*other = far.qp;
	return near;
}

/* The source begins `id` bytes into the peer's buffer. A second piece may be empty. */
static void post_read(struct endpoint *self, uint64_t id, struct ibv_mr *sink, const struct piece pieces[2])
{
	struct ibv_sge list[2];
	for (int i = 0; i < 2; i++)
		list[i] = (struct ibv_sge){ (uintptr_t)sink->addr + pieces[i].offset, pieces[i].length, sink->lkey };
	struct ibv_send_wr request = {
		.wr_id = id, .sg_list = list, .num_sge = pieces[1].length ? 2 : 1, .opcode = IBV_WR_RDMA_READ,
		.wr.rdma = { self->peer.buffer + id, self->peer.rkey },
	}, *bad;
	CHECK(ibv_post_send(self->qp, &request, &bad) == 0);
}

/* Checks what that READ has brought, and blanks it again. */
static void take_data(struct endpoint *self, uint64_t id, struct ibv_mr *sink, const struct piece pieces[2])
{
	for (size_t i = 0, done = 0; i < 2; done += pieces[i++].length) {
		unsigned char *bytes = (unsigned char *)sink->addr + pieces[i].offset;
		CHECK(memcmp(bytes, self->buffer + id + done, pieces[i].length) == 0);
		memset(bytes, BLANK, pieces[i].length);
	}
}

/* A READ that is under way, at one byte of each page. */
static void expect_blank_or_right(struct endpoint *self, uint64_t id, struct ibv_mr *sink, const struct piece pieces[2])
{
	const volatile unsigned char *bytes = sink->addr;
	for (size_t i = 0, done = 0; i < 2; done += pieces[i++].length)
		for (size_t at = id; at < pieces[i].length; at += PAGE) {
			unsigned char byte = bytes[pieces[i].offset + at];
			CHECK(byte == BLANK || byte == self->buffer[id + done + at]);
		}
}

static void read_and_check(struct endpoint *self, uint64_t id, struct ibv_mr *sink, const struct piece pieces[2])
{
	post_read(self, id, sink, pieces);
	expect_success(self->send_cq);
	take_data(self, id, sink, pieces);
	expect_blank(sink->addr, sink->length);
}

/* Three READs of 1.5 MiB and two pages in all. */
static void shapes_that_qualify(void)
{
	const struct piece shapes[][2] = { { { 0, SHORTEST } }, { { 2 * PAGE, SEGMENT }, { 0, PAGE } }, { { MIB, MIB } } };
	struct endpoint self = connect_to_child();
	struct ibv_mr *sink = new_sink(self.pd, 2 * MIB);
	for (size_t i = 0; i < sizeof shapes / sizeof *shapes; i++)
		read_and_check(&self, i, sink, shapes[i]);
}

/* One is too short, two have an odd length, and three an odd SGE. */
static void shapes_that_just_miss(void)
{
	const struct piece shapes[][2] = {
		{ { 0, SEGMENT } },
		{ { 0, SHORTEST - 1 } },
		{ { 0, SHORTEST + 1 } },
		{ { 1, SHORTEST } },
		{ { 0, SEGMENT }, { MIB - 1, PAGE } },
		{ { 0, SEGMENT - 1 }, { MIB, PAGE + 1 } },
	};
	struct endpoint self = connect_to_child();
	struct ibv_mr *sink = new_sink(self.pd, 2 * MIB);
	for (size_t i = 0; i < sizeof shapes / sizeof *shapes; i++)
		read_and_check(&self, i, sink, shapes[i]);
}

/* The port of a UDP socket that is bound to every address and is not RoCE's own, or else 0. */
static in_port_t flow_port(int fd)
{
	struct sockaddr_in6 name;
	socklen_t length = sizeof name;
	if (getsockname(fd, (void *)&name, &length) != 0 || ntohs(name.sin6_port) == atoi(getenv("NICLESS_UDP_PORT")))
		return 0;
	bool is_anywhere = name.sin6_family == AF_INET6 ? IN6_IS_ADDR_UNSPECIFIED(&name.sin6_addr) :
							  name.sin6_family == AF_INET && name.sin6_flowinfo == INADDR_ANY;
	return is_anywhere ? name.sin6_port : 0;
}

static int count_flows(in_port_t *port)
{
	int count = 0;
	for (int fd = 0; fd < 100; fd++)
		if (flow_port(fd))
			count++, *port = flow_port(fd);
	return count;
}

/* Junk of any size, or what looks like a response of another generation, to our own flow. */
static void send_junk(int stranger, in_port_t port)
{
	static unsigned char junk[65507];
	struct sockaddr_in flow = { AF_INET, port, { htonl(INADDR_LOOPBACK) }, { 0 } };
	ssize_t length = (ssize_t[]){ 0, 11, 1048, 61464, sizeof junk }[rand() % 5];
	memset(junk, rand() % 2 ? 0xe5 : 0x77, length);
	CHECK(sendto(stranger, junk, length, 0, (void *)&flow, sizeof flow) == length);
}

static void strangers_write_to_the_flow(void)
{
	const struct piece shape[2] = { { MIB, MIB - PAGE }, { PAGE, SEGMENT } };
	struct endpoint self = connect_to_child();
	struct ibv_mr *sink = new_sink(self.pd, 2 * MIB);
	int stranger = socket(AF_INET, SOCK_DGRAM, 0);
	in_port_t port;
	read_and_check(&self, 0, sink, shape);
	CHECK(count_flows(&port) == 1);
	for (int id = 0; id < 40; id++) {
		struct ibv_wc completion;
		post_read(&self, id, sink, shape);
		for (int polls = 0; ibv_poll_cq(self.send_cq, 1, &completion) == 0; polls++) {
			if (polls < 400 && polls % 20 == 0)
				send_junk(stranger, port);
			expect_blank_or_right(&self, id, sink, shape);
		}
		CHECK(completion.status == IBV_WC_SUCCESS);
		take_data(&self, id, sink, shape);
		send_junk(stranger, port);
		usleep(2000);
		expect_blank(sink->addr, sink->length);
	}
}

/* The first round negotiates, so that in the second all join the queue in the order of posting. */
static void two_hundred_queue_pairs_read_at_once(void)
{
	static struct endpoint ends[MANY];
	struct endpoint all = patterned_endpoint();
	struct ibv_mr *sink = new_sink(all.pd, MANY * SHORTEST);
	CHECK(all.send_cq = ibv_create_cq(all.context, MANY, NULL, NULL, 0));
	for (int i = 0; i < MANY; i++)
		ends[i] = loop_back(all, NULL);
	int flows = atoi(getenv("NICLESS_TID_FLOWS")), overtakers = 0;
	for (int round = 0; round < 2; round++) {
		for (uint32_t i = 0; i < MANY; i++)
			post_read(&ends[i], i, sink, (struct piece[2]){ { i * SHORTEST, SHORTEST } });
		for (int finished = 0; finished < MANY; finished++) {
			struct ibv_wc completion = next_completion(all.send_cq);
			int id = completion.wr_id;
			CHECK(completion.status == IBV_WC_SUCCESS);
			take_data(&all, id, sink, (struct piece[2]){ { id * SHORTEST, SHORTEST } });
			overtakers += round == 1 && id >= finished + flows;
		}
	}
	CHECK(count_flows(&(in_port_t){ 0 }) <= flows);
	fprintf(stderr, "the program saw: overtakers=%d\n", overtakers);
}

/* With one flow, which each READ needs back from the one before. The peer is in this process. */
static void reads_are_cut_short(void)
{
	enum { ERROR, RESET, DESTROY, DEREGISTER, ENDINGS };
	const struct piece shape[2] = { { 0, 3 * MIB } };
	struct endpoint all = patterned_endpoint();
	for (int ending = 0; ending < ENDINGS; ending++) {
		struct ibv_qp *far;
		struct endpoint self = loop_back(all, &far);
		struct ibv_mr *sink = new_sink(all.pd, 3 * MIB);
		unsigned char *bytes = sink->addr;
		read_and_check(&self, 0, sink, shape);
		/* A peer in ERR answers nothing, so the READ stays in flight. */
		CHECK(ibv_modify_qp(far, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_ERR }, IBV_QP_STATE) == 0);
		post_read(&self, 0, sink, shape);
		in_port_t port;
		CHECK(count_flows(&port) == 1);
		pid_t child = fork();
		if (!child)
			_exit(count_flows(&port));
		expect_clean_exit(child);
		struct ibv_qp_attr attr = { .qp_state = ending == ERROR ? IBV_QPS_ERR : IBV_QPS_RESET };
		if (ending == DESTROY)
			CHECK(ibv_destroy_qp(self.qp) == 0);
		else if (ending == DEREGISTER)
			CHECK(ibv_dereg_mr(sink) == 0);
		else
			CHECK(ibv_modify_qp(self.qp, &attr, IBV_QP_STATE) == 0);
		int stranger = socket(AF_INET, SOCK_DGRAM, 0);
		for (int i = 0; i < 10; i++)
			send_junk(stranger, port);
		close(stranger);
		if (ending == ERROR || ending == DEREGISTER)
			CHECK(next_completion(all.send_cq).status == (ending == ERROR ? IBV_WC_WR_FLUSH_ERR : IBV_WC_LOC_PROT_ERR));
		usleep(3000);
		expect_blank(bytes, 3 * MIB);
		CHECK(ibv_destroy_qp(far) == 0 && (ending == DESTROY || ibv_destroy_qp(self.qp) == 0));
	}
	CHECK(ibv_destroy_qp(all.qp) == 0 && count_flows(&(in_port_t){ 0 }) == 0);
}

/* The progress thread takes the responses. */
static void the_reader_sleeps(void)
{
	const struct piece shape[2] = { { 0, 2 * MIB } };
	struct endpoint self = connect_to_child();
	struct ibv_mr *sink = new_sink(self.pd, 2 * MIB);
	post_read(&self, 0, sink, shape);
	while (memcmp(sink->addr, self.buffer, 2 * MIB) != 0)
		usleep(1000);
	expect_success(self.send_cq);
}

int main(int argc, char **argv)
{
	return RUN_CASE(CASE(shapes_that_qualify), CASE(shapes_that_just_miss), CASE(strangers_write_to_the_flow),
			CASE(two_hundred_queue_pairs_read_at_once), CASE(reads_are_cut_short), CASE(the_reader_sleeps));
}
