/* A host whose device fails, or whose standard error is not read. */
#include "connection.h"

#include <dirent.h>
#include <poll.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>

static struct connection connection;

static void expect_fatal_event(struct ibv_context *context)
{
	struct ibv_async_event event;
	CHECK(ibv_get_async_event(context, &event) == 0 && event.event_type == IBV_EVENT_DEVICE_FATAL);
	ibv_ack_async_event(&event);
}

static void *sleep_on(void *channel)
{
	struct ibv_cq *cq;
	CHECK(ibv_get_cq_event(channel, &cq, &(void *){ 0 }) == 0);
	ibv_ack_cq_events(cq, 1);
	return NULL;
}

/* The child's device fails some time after `provoke`, and the parent is its peer. */
static void expect_failure_at_both_ends(void (*prepare)(void), void (*provoke)(void))
{
	struct endpoint *end = &connection.end;
	connection.socket = fork_peer(&connection.child);
	if (!connection.child)
		prepare();
	connection = join(connection.socket, connection.child);
	if (connection.child) {
		meet(connection.socket);
		CHECK(post(end, IBV_WR_RDMA_READ, 8) == 0 && next_completion(end->send_cq).status != IBV_WC_SUCCESS);
		meet(connection.socket);
		return outlive_peer(&connection);
	}
	struct ibv_context *other = open_first_device();
	struct ibv_comp_channel *channel = ibv_create_comp_channel(other);
	struct ibv_cq *idle = ibv_create_cq(other, 1, NULL, channel, 0);
	struct rdma_event_channel *requests = rdma_create_event_channel();
	struct rdma_cm_id *listener;
	pthread_t sleeper;
	CHECK(rdma_create_id(requests, &listener, NULL, RDMA_PS_TCP) == 0);
	CHECK(rdma_bind_addr(listener, &(struct sockaddr){ .sa_family = AF_INET }) == 0 && rdma_listen(listener, 1) == 0);
	post_receive(end, 8);
	CHECK(ibv_req_notify_cq(idle, 0) == 0 && pthread_create(&sleeper, NULL, sleep_on, channel) == 0);
	provoke();

	expect_fatal_event(end->context);
	expect_fatal_event(other);
	expect_event(connection.events, RDMA_CM_EVENT_DEVICE_REMOVAL);
	expect_event(requests, RDMA_CM_EVENT_DEVICE_REMOVAL);
	CHECK(pthread_join(sleeper, NULL) == 0);
	CHECK(next_completion(end->recv_cq).status == IBV_WC_WR_FLUSH_ERR);
	CHECK(post(end, IBV_WR_SEND, 8) == 0 && next_completion(end->send_cq).status == IBV_WC_WR_FLUSH_ERR);
	CHECK_NULL(ibv_alloc_pd(other), EIO);
	/* The peer must hear of it while this process lives. */
	meet(connection.socket);
	meet(connection.socket);
	destroy_connection(&connection);
	CHECK(rdma_destroy_id(listener) == 0 && ibv_destroy_cq(idle) == 0 && ibv_close_device(other) == 0);
	CHECK(ibv_alloc_pd(open_first_device()));
}

static void do_nothing(void)
{
}

static void ask_for_a_panic(void)
{
	CHECK(setenv("NICLESS_FAULT", "fatal=2s", true) == 0);
}

static void a_panic_is_fatal_at_both_ends(void)
{
	expect_failure_at_both_ends(ask_for_a_panic, do_nothing);
}

/* The thread notices when it next wakes, which `nicless stat` makes it do. */
static void spoil_every_epoll_set(void)
{
	int nothing = open("/dev/null", O_RDONLY);
	DIR *descriptors = opendir("/proc/self/fd");
	for (struct dirent *entry; (entry = readdir(descriptors));) {
		char target[32] = "";
		if (readlinkat(dirfd(descriptors), entry->d_name, target, sizeof target - 1) > 0 && strstr(target, "eventpoll"))
			CHECK(dup2(nothing, atoi(entry->d_name)) >= 0);
	}
	struct pollfd fatal = { .fd = connection.end.context->async_fd, .events = POLLIN };
	while (poll(&fatal, 1, 10) == 0)
		CHECK(system("\"$HOME/nicless\" stat > /dev/null") != -1);
}

static void a_thread_that_must_stop_is_fatal_at_both_ends(void)
{
	expect_failure_at_both_ends(do_nothing, spoil_every_epoll_set);
}

static void a_full_standard_error_stops_nothing_and_loses_nothing(void)
{
	static char text[1 << 17];
	int log[2];
	struct endpoint a, b;
	make_pair(open_first_device(), &a, &b);
	CHECK(pipe(log) == 0);
	int room = fcntl(log[1], F_GETPIPE_SZ);
	CHECK(write(log[1], text, room) == room && dup2(log[1], STDERR_FILENO) == STDERR_FILENO);
	a.peer.rkey++;
	CHECK(post(&a, IBV_WR_RDMA_WRITE, 8) == 0 && next_completion(a.send_cq).status == IBV_WC_REM_ACCESS_ERR);
	expect_working(a.context);
	CHECK(read(log[0], text, room) == room && ibv_dealloc_pd(a.pd) == EBUSY);
	CHECK(read(log[0], text, sizeof text - 1) > 0 && strstr(text, "rkey"));
}

static void a_log_at_the_file_size_limit_raises_no_signal(void)
{
	struct endpoint end = make_endpoint(open_first_device());
	CHECK(dup2(memfd_create("log", 0), STDERR_FILENO) == STDERR_FILENO);
	CHECK(setrlimit(RLIMIT_FSIZE, &(struct rlimit){ 0, 0 }) == 0 && ibv_dealloc_pd(end.pd) == EBUSY);
}

/* The word before a block is its size. */
static void a_damaged_heap_aborts(void)
{
	struct ibv_pd *volatile pd = ibv_alloc_pd(open_first_device());
	CHECK(pd && setrlimit(RLIMIT_CORE, &(struct rlimit){ 0, 0 }) == 0);
	((size_t *)pd)[-1] = 3;
	ibv_dealloc_pd(pd);
}

int main(int argc, char **argv)
{
	return RUN_CASE(CASE(a_panic_is_fatal_at_both_ends), CASE(a_thread_that_must_stop_is_fatal_at_both_ends),
			CASE(a_full_standard_error_stops_nothing_and_loses_nothing),
			CASE(a_log_at_the_file_size_limit_raises_no_signal), CASE(a_damaged_heap_aborts));
}
