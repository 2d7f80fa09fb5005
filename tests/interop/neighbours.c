/* Processes on this host that are paused or dead, as peers and as mere neighbours. */
#include "../guest/endpoint.h"

#include <rdma/rdma_cma.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/resource.h>
#include <sys/syscall.h>

enum { LONG = 1 << 20, PORT = 7471 };

static void stop(pid_t process)
{
	CHECK(kill(process, SIGSTOP) == 0 && waitpid(process, NULL, WUNTRACED) == process);
}

static void end(pid_t process)
{
	CHECK(kill(process, SIGKILL) == 0 && waitpid(process, NULL, 0) == process);
}

/* The child dies with its parent, even if it is stopped. */
static int fork_mortal(pid_t *child)
{
	int socket = fork_peer(child);
	CHECK(*child || prctl(PR_SET_PDEATHSIG, SIGKILL) == 0);
	return socket;
}

/* One timeout of a few milliseconds now fails a request. */
static void make_impatient(struct endpoint *link)
{
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_SQD, .timeout = 10, .retry_cnt = 0 };
	CHECK(ibv_modify_qp(link->qp, &attr, IBV_QP_STATE) == 0);
	CHECK(ibv_modify_qp(link->qp, &attr, IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT) == 0);
	attr.qp_state = IBV_QPS_RTS;
	CHECK(ibv_modify_qp(link->qp, &attr, IBV_QP_STATE) == 0);
}

/* Connects to a child, which calls `then` and from there on only serves. */
static struct endpoint connect_to_child(pid_t *child, void (*then)(struct endpoint *))
{
	int socket = fork_mortal(child);
	struct endpoint link = connect_over(socket, open_first_device());
	if (!*child && then)
		then(&link);
	meet(socket);
	while (!*child)
		pause();
	close(socket);
	return link;
}

static void expect_carried(struct endpoint *link, uint32_t length)
{
	fill(link, length, length);
	CHECK(post(link, IBV_WR_RDMA_WRITE, length) == 0);
	expect_success(link->send_cq);
	memset(link->buffer, 0, length);
	CHECK(post(link, IBV_WR_RDMA_READ, length) == 0);
	expect_success(link->send_cq);
	expect_filled(link, length, length);
}

static void post_one_receive(struct endpoint *link)
{
	post_receive(link, LONG);
}

static void requests_wait_for_a_paused_peer(void)
{
	pid_t peer;
	struct endpoint link = connect_to_child(&peer, post_one_receive);
	make_impatient(&link);
	fill(&link, LONG, 7);
	const enum ibv_wr_opcode opcodes[] = { IBV_WR_SEND, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ };
	for (int i = 0; i < 3; i++) {
		stop(peer);
		if (opcodes[i] == IBV_WR_RDMA_READ)
			memset(link.buffer, 0, LONG);
		CHECK(post(&link, opcodes[i], LONG) == 0);
		usleep(400000);
		CHECK(kill(peer, SIGCONT) == 0);
		expect_success(link.send_cq);
	}
	expect_filled(&link, LONG, 7);
}

static void a_peer_that_is_killed_while_paused_is_gone(void)
{
	pid_t peer;
	struct endpoint link = connect_to_child(&peer, NULL);
	expect_carried(&link, 8);
	make_impatient(&link);
	stop(peer);
	CHECK(post(&link, IBV_WR_RDMA_WRITE, 8) == 0);
	usleep(200000);
	end(peer);
	CHECK(next_completion(link.send_cq).status == IBV_WC_RETRY_EXC_ERR);
}

static void fail_qp(struct endpoint *link)
{
	CHECK(ibv_modify_qp(link->qp, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_ERR }, IBV_QP_STATE) == 0);
}

static void a_running_peer_that_does_not_answer_is_not_waited_for(void)
{
	void (*const mishaps[])(struct endpoint *) = { fail_qp, destroy_endpoint };
	for (int i = 0; i < 2; i++) {
		pid_t peer;
		struct endpoint link = connect_to_child(&peer, mishaps[i]);
		make_impatient(&link);
		CHECK(post(&link, IBV_WR_RDMA_WRITE, 8) == 0);
		CHECK(next_completion(link.send_cq).status == IBV_WC_RETRY_EXC_ERR);
	}
}

static void use_up_descriptors(struct endpoint *link)
{
	(void)link;
	CHECK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){ 128, 128 }) == 0);
	while (dup(2) >= 0)
		;
}

static void give_up_root(struct endpoint *link)
{
	(void)link;
	CHECK(geteuid() != 0 || (chroot("/proc/self/fdinfo") == 0 && setuid(65534) == 0 && prctl(PR_SET_PDEATHSIG, SIGKILL) == 0));
}

static void a_confined_peer_stays_reachable_while_others_come_and_go(void)
{
	void (*const confinements[])(struct endpoint *) = { use_up_descriptors, give_up_root };
	for (int i = 0; i < 2; i++) {
		pid_t elder, peer, newcomer;
		connect_to_child(&elder, NULL);
		struct endpoint link = connect_to_child(&peer, confinements[i]);
		end(elder);
		expect_carried(&link, LONG);
		struct endpoint other = connect_to_child(&newcomer, NULL);
		expect_carried(&other, LONG);
		stop(newcomer);
		expect_carried(&link, LONG);
		end(newcomer);
		end(peer);
	}
}

static struct rdma_cm_id *cm_endpoint(const char *address, int port, int flags)
{
	char service[8];
	struct rdma_addrinfo hints = { .ai_flags = flags, .ai_port_space = RDMA_PS_TCP }, *found;
	struct ibv_qp_init_attr qp = { .qp_type = IBV_QPT_RC, .cap = { 1, 1, 1, 1, 0 } };
	struct rdma_cm_id *id;
	sprintf(service, "%d", port);
	CHECK(rdma_getaddrinfo(address, service, &hints, &found) == 0 && rdma_create_ep(&id, found, NULL, &qp) == 0);
	rdma_freeaddrinfo(found);
	return id;
}

static pid_t start_server(const char *address, int port)
{
	pid_t server;
	int socket = fork_mortal(&server);
	struct rdma_cm_id *listener = server ? NULL : cm_endpoint(address, port, RAI_PASSIVE), *id;
	CHECK(server || rdma_listen(listener, 8) == 0);
	meet(socket);
	close(socket);
	while (!server)
		CHECK(rdma_get_request(listener, &id) == 0 && rdma_accept(id, NULL) == 0);
	return server;
}

/* A new job connects, and is told at once of a port that has no listener. */
static void expect_new_job(const char *address, bool with_refusal)
{
	pid_t server = start_server(address, PORT), client;
	close(fork_mortal(&client));
	if (!client) {
		CHECK(rdma_connect(cm_endpoint(address, PORT, 0), NULL) == 0);
		if (with_refusal)
			CHECK_MINUS_ONE(rdma_connect(cm_endpoint(address, PORT + 99, 0), NULL), ECONNREFUSED);
		exit(0);
	}
	expect_clean_exit(client);
	end(server);
}

/* More of them than a request is repeated, so that chance is not enough. */
static void start_stopped_servers(const char *address, pid_t servers[24])
{
	for (int i = 0; i < 24; i++)
		servers[i] = start_server(address, PORT + 1 + i);
	for (int i = 0; i < 24; i++)
		stop(servers[i]);
}

static void jobs_connect_among_stopped_and_dead_ones(void)
{
	pid_t servers[24];
	start_stopped_servers("127.0.0.1", servers);
	for (int i = 0; i < 24; i += 6) {
		expect_new_job("127.0.0.1", i == 0);
		end(servers[i]);
	}
}

/* For a client on another host. The neighbours are stopped after the server has met them. */
static void serve_among_stopped_ones(void)
{
	pid_t servers[24];
	start_server("0.0.0.0", PORT);
	start_stopped_servers("0.0.0.0", servers);
	CHECK(puts("listening") > 0 && fflush(stdout) == 0);
	pause();
}

static void connect_often(void)
{
	for (int i = 0; i < 8; i++)
		CHECK(rdma_connect(cm_endpoint(getenv("SERVER"), PORT, 0), NULL) == 0);
}

/* A process that is stopped at one of the system calls by which it joins and leaves. Returns 0 if it had left by then. */
static pid_t stopped_amid_joining(int calls)
{
	pid_t child;
	int status, binds = 0;
	close(fork_mortal(&child));
	if (!child) {
		struct ibv_context *context = open_first_device();
		CHECK(ptrace(PTRACE_TRACEME, 0, NULL, NULL) == 0 && raise(SIGSTOP) == 0);
		struct endpoint link = make_endpoint(context);
		destroy_endpoint(&link);
		_exit(ibv_close_device(context));
	}
	CHECK(waitpid(child, &status, 0) == child && ptrace(PTRACE_SETOPTIONS, child, NULL, PTRACE_O_TRACESYSGOOD) == 0);
	while (calls > 0) {
		struct __ptrace_syscall_info call;
		CHECK(ptrace(PTRACE_SYSCALL, child, NULL, NULL) == 0 && waitpid(child, &status, 0) == child);
		if (!WIFSTOPPED(status))
			return 0;
		CHECK(ptrace(PTRACE_GET_SYSCALL_INFO, child, sizeof call, &call) > 0);
		if (call.op != PTRACE_SYSCALL_INFO_ENTRY)
			continue;
		binds += call.entry.nr == SYS_bind;
		/* These change the names, the sockets and the steering. */
		calls -= binds && (call.entry.nr == SYS_bind || call.entry.nr == SYS_listen || call.entry.nr == SYS_setsockopt ||
				   call.entry.nr == SYS_close);
	}
	return child;
}

static void a_job_that_is_stopped_at_any_step_harms_nobody(void)
{
	pid_t peer, stopped;
	struct endpoint link = connect_to_child(&peer, NULL);
	for (int calls = 1; (stopped = stopped_amid_joining(calls)); calls++) {
		expect_carried(&link, 8);
		expect_new_job("127.0.0.1", false);
		expect_carried(&link, 8);
		end(stopped);
	}
}

/* For longer than a request is repeated to a host that says nothing. */
static void a_connection_waits_for_a_paused_listener(void)
{
	pid_t server = start_server("127.0.0.1", PORT), client;
	stop(server);
	close(fork_mortal(&client));
	if (!client)
		exit(rdma_connect(cm_endpoint("127.0.0.1", PORT, 0), NULL));
	sleep(15);
	CHECK(kill(server, SIGCONT) == 0);
	expect_clean_exit(client);
}

int main(int argc, char **argv)
{
	return RUN_CASE(CASE(requests_wait_for_a_paused_peer), CASE(a_peer_that_is_killed_while_paused_is_gone),
			CASE(a_running_peer_that_does_not_answer_is_not_waited_for),
			CASE(a_confined_peer_stays_reachable_while_others_come_and_go),
			CASE(jobs_connect_among_stopped_and_dead_ones), CASE(serve_among_stopped_ones), CASE(connect_often),
			CASE(a_job_that_is_stopped_at_any_step_harms_nobody), CASE(a_connection_waits_for_a_paused_listener));
}
