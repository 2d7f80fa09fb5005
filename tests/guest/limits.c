/* A host that is short of memory, threads, stack or processors. */
#include "connection.h"

#include <dirent.h>
#include <limits.h>
#include <sched.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <time.h>

static struct connection connection;

/* Only the child goes on. */
static void leave_parent_idle(void)
{
	if (connection.child) {
		outlive_peer(&connection);
		exit(0);
	}
}

static void set_limit(int resource, rlim_t value)
{
	struct rlimit limit;
	CHECK(getrlimit(resource, &limit) == 0);
	limit.rlim_cur = value < limit.rlim_max ? value : limit.rlim_max;
	CHECK(setrlimit(resource, &limit) == 0);
}

static void allow_more(int resource, size_t bytes)
{
	unsigned long size, data;
	FILE *pages = fopen("/proc/self/statm", "r");
	CHECK(pages && fscanf(pages, "%lu %*u %*u %*u %*u %lu", &size, &data) == 2 && fclose(pages) == 0);
	set_limit(resource, (resource == RLIMIT_AS ? size : data) * getpagesize() + bytes);
}

enum kind { PD, MR, CQ, QP, SRQ, ID, KINDS };

static void *create(enum kind kind)
{
	struct endpoint *end = &connection.end;
	struct ibv_qp_init_attr wanted = qp_wanted_for(end);
	struct rdma_cm_id *id;
	switch (kind) {
	case PD:
		return ibv_alloc_pd(end->context);
	case MR:
		return ibv_reg_mr(end->pd, end->buffer, 1, ALL_ACCESS);
	case CQ:
		return ibv_create_cq(end->context, 100, NULL, NULL, 0);
	case QP:
		return ibv_create_qp(end->pd, &wanted);
	case SRQ:
		return ibv_create_srq(end->pd, &(struct ibv_srq_init_attr){ .attr = { 100, 1, 0 } });
	default:
		return rdma_create_id(connection.events, &id, NULL, RDMA_PS_TCP) ? NULL : id;
	}
}

static void fill_memory_with(enum kind kind)
{
	while (create(kind))
		;
	CHECK(errno == ENOMEM);
	write_and_read_back(&connection, 1 << 20);
}

static void run_out_of(int resource)
{
	struct ibv_device_attr device;
	connection = connect_to_child();
	leave_parent_idle();
	write_and_read_back(&connection, 1);
	for (enum kind kind = 0; kind < KINDS; kind++) {
		allow_more(resource, 6 << 20);
		fill_memory_with(kind);
		set_limit(resource, RLIM_INFINITY);
	}
	/* Now the program takes the last byte itself, and keeps asking. */
	allow_more(resource, 0);
	for (size_t size = 1 << 20; size; size /= 2)
		for (void *volatile block = &size; block;)
			block = malloc(size);
	for (int round = 0; round < 20000; round++)
		CHECK_NULL(create(round % KINDS), ENOMEM);
	CHECK(ibv_query_device(connection.end.context, &device) == 0);
	CHECK(ibv_resize_cq(connection.end.recv_cq, device.max_cqe) == ENOMEM);
	write_and_read_back(&connection, BUFFER_SIZE);
	set_limit(resource, RLIM_INFINITY);
	for (enum kind kind = 0; kind < KINDS; kind++)
		CHECK(create(kind));
}

static void no_address_space_is_enomem_and_connections_go_on(void)
{
	run_out_of(RLIMIT_AS);
}

static void no_data_segment_is_enomem_and_connections_go_on(void)
{
	run_out_of(RLIMIT_DATA);
}

/* Whether a whole endpoint could be made. */
static bool try_from_the_start(void)
{
	struct ibv_device **list = ibv_get_device_list(NULL);
	struct endpoint *end = &connection.end;
	bool is_made = list && (end->context = ibv_open_device(list[0])) && (end->pd = create(PD)) &&
		       (end->send_cq = end->recv_cq = create(CQ)) && create(QP);
	CHECK(is_made || errno == ENOMEM);
	return is_made;
}

static void any_limit_from_the_start_is_enomem_or_enough(void)
{
	for (size_t room = 0;; room += 192 << 10) {
		enum { ENOUGH = 7 };
		int status;
		if (fork() == 0) {
			allow_more(RLIMIT_AS, room);
			_exit(try_from_the_start() ? ENOUGH : 0);
		}
		CHECK(wait(&status) > 0 && WIFEXITED(status));
		if (WEXITSTATUS(status) == ENOUGH)
			return;
		CHECK(WEXITSTATUS(status) == 0 && room < 64 << 20);
	}
}

static void no_thread_is_enomem_until_there_is_one(void)
{
	set_limit(RLIMIT_NPROC, 0);
	CHECK(!try_from_the_start());
	set_limit(RLIMIT_NPROC, RLIM_INFINITY);
	CHECK(try_from_the_start());
}

/* Of 16 KiB, the rest is for the thread's own data, the program and a signal's frame. */
enum { DEEPEST = 9 << 10, PAINTED = 64 << 10, PAINT = 0xa5 };
static bool is_too_deep;

/* Paints the stack below its caller, or says how much of the paint has gone. */
__attribute__((noinline)) static size_t paint(bool anew)
{
	volatile unsigned char below[PAINTED];
	size_t untouched = 0;
	__asm__ volatile("" : : "r"(below) : "memory");
	for (; untouched < PAINTED && (anew || below[untouched] == PAINT); untouched++)
		below[untouched] = PAINT;
	return PAINTED - untouched;
}

static void judge(const char *step, size_t depth)
{
	printf("%5zu %s\n", depth, step);
	is_too_deep |= depth > DEEPEST;
}

#define MEASURE(...) (paint(true), (void)(__VA_ARGS__), judge(#__VA_ARGS__, paint(false)))

static void write_many(struct endpoint *end)
{
	for (int i = 0; i < QUEUE_DEPTH; i++)
		CHECK(post(end, IBV_WR_RDMA_WRITE, 8) == 0);
	for (int i = 0; i < QUEUE_DEPTH; i++)
		expect_success(end->send_cq);
}

static void verbs_fit_a_small_stack(void)
{
	static struct ibv_device_attr_ex device;
	static struct rdma_addrinfo *found;
	static pid_t child;
	struct endpoint *end = &connection.end;
	int socket = fork_peer(&child);
	MEASURE(ibv_close_device(open_first_device()));
	MEASURE(connection = join(socket, child));
	MEASURE(ibv_query_device_ex(end->context, NULL, &device));
	MEASURE(rdma_getaddrinfo("127.0.0.1", "9", &(struct rdma_addrinfo){ .ai_flags = RAI_NUMERICHOST }, &found));
	for (enum kind kind = 0; kind < KINDS; kind++)
		MEASURE(CHECK(create(kind)));
	MEASURE(CHECK(ibv_dealloc_pd(end->pd) == EBUSY));
	MEASURE(CHECK(!ibv_reg_mr(end->pd, (void *)8, 8, ALL_ACCESS)));
	MEASURE(CHECK(ibv_modify_qp(end->qp, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_RTR }, IBV_QP_STATE)));
	/* Each serves the other from within its polls. */
	for (int turn = 0; turn < 2; turn++) {
		post_receive(end, 8);
		meet(socket);
		if (turn == !child) {
			MEASURE(expect_success(end->recv_cq));
			continue;
		}
		MEASURE(write_many(end));
		MEASURE(write_and_read_back(&connection, BUFFER_SIZE));
		MEASURE(ibv_req_notify_cq(end->recv_cq, 0), post(end, IBV_WR_SEND, 8), expect_success(end->send_cq));
	}
	meet(socket);
	if (!child) {
		end->peer.rkey++;
		MEASURE(post(end, IBV_WR_RDMA_READ, 8), CHECK(next_completion(end->send_cq).status != IBV_WC_SUCCESS));
	}
	meet(socket);
	MEASURE(rdma_disconnect(connection.id), rdma_destroy_qp(connection.id), rdma_destroy_id(connection.id));
	fflush(stdout);
	if (child)
		expect_clean_exit(child);
	CHECK(!is_too_deep);
}

static void *live_a_whole_life(void *unused)
{
	connection = join(connection.socket, connection.child);
	if (!connection.child)
		write_and_read_back(&connection, 1 << 20);
	meet(connection.socket);
	destroy_connection(&connection);
	return unused;
}

static void a_thread_with_the_least_stack_connects_and_carries_data(void)
{
	pthread_attr_t small;
	pthread_t thread;
	connection.socket = fork_peer(&connection.child);
	CHECK(pthread_attr_init(&small) == 0 && pthread_attr_setstacksize(&small, PTHREAD_STACK_MIN) == 0);
	CHECK(pthread_create(&thread, &small, live_a_whole_life, NULL) == 0 && pthread_join(thread, NULL) == 0);
	if (connection.child)
		expect_clean_exit(connection.child);
}

static void pin_here(void)
{
	cpu_set_t one;
	CPU_ZERO(&one);
	CPU_SET(sched_getcpu(), &one);
	CHECK(sched_setaffinity(0, sizeof one, &one) == 0);
}

static void schedule(int policy)
{
	CHECK(sched_setscheduler(0, policy, &(struct sched_param){ policy != SCHED_OTHER }) == 0);
}

/* The kernel throttles a real-time thread after most of a second, which would hide the fault. */
static bool spin_on_memory(volatile unsigned char *byte, unsigned char value)
{
	for (clock_t end = clock() + CLOCKS_PER_SEC / 2; *byte != value && clock() < end;)
		;
	return *byte == value;
}

/* A spinner on every processor would leave an ordinary thread none. */
static void expect_our_threads_above(int priority)
{
	DIR *tasks = opendir("/proc/self/task");
	for (struct dirent *task; (task = readdir(tasks));) {
		struct sched_param its;
		pid_t thread = atoi(task->d_name);
		if (thread && thread != gettid())
			CHECK(sched_getparam(thread, &its) == 0 && its.sched_priority > priority);
	}
	closedir(tasks);
}

static void expect_a_write_while_spinning(int policy_before, int policy_after)
{
	connection.socket = fork_peer(&connection.child);
	if (connection.child) {
		pin_here();
		schedule(policy_before);
	}
	connection = join(connection.socket, connection.child);
	connection.end.buffer[0] = !connection.child;
	/* Before the spinning begins: on a busy machine an ordinary writer that woke behind the spinner would stay there. */
	if (!connection.child)
		CHECK(sched_setscheduler(0, SCHED_FIFO, &(struct sched_param){ 2 }) == 0);
	meet(connection.socket);
	if (connection.child) {
		schedule(policy_after);
		CHECK(spin_on_memory(connection.end.buffer, 1));
		schedule(SCHED_OTHER);
		expect_our_threads_above(1);
		return outlive_peer(&connection);
	}
	usleep(10000);
	CHECK(post(&connection.end, IBV_WR_RDMA_WRITE, 1) == 0);
	schedule(SCHED_OTHER);
	expect_success(connection.end.send_cq);
}

static void a_pinned_real_time_spinner_sees_a_write(void)
{
	expect_a_write_while_spinning(SCHED_RR, SCHED_RR);
}

static void a_spinner_that_turns_real_time_later_sees_a_write(void)
{
	expect_a_write_while_spinning(SCHED_OTHER, SCHED_FIFO);
}

int main(int argc, char **argv)
{
	return RUN_CASE(CASE(no_address_space_is_enomem_and_connections_go_on),
			CASE(no_data_segment_is_enomem_and_connections_go_on),
			CASE(any_limit_from_the_start_is_enomem_or_enough), CASE(no_thread_is_enomem_until_there_is_one),
			CASE(verbs_fit_a_small_stack), CASE(a_thread_with_the_least_stack_connects_and_carries_data),
			CASE(a_pinned_real_time_spinner_sees_a_write), CASE(a_spinner_that_turns_real_time_later_sees_a_write));
}
