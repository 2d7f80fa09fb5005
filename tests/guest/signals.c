/* A host that handles signals and cancels threads. */
#include "endpoint.h"

#include <dirent.h>
#include <stdatomic.h>
#include <sys/syscall.h>
#include <sys/time.h>

static atomic_int ticks;

static void count_tick(int signal)
{
	(void)signal;
	ticks++;
}

static void tick_often(int flags)
{
	CHECK(sigaction(SIGALRM, &(struct sigaction){ .sa_handler = count_tick, .sa_flags = flags }, NULL) == 0);
	CHECK(setitimer(ITIMER_REAL, &(struct itimerval){ { 0, 200 }, { 0, 200 } }, NULL) == 0);
}

static unsigned long long blocked_in(const char *task)
{
	char line[512];
	snprintf(line, sizeof line, "/proc/self/task/%s/status", task);
	FILE *status = fopen(line, "r");
	unsigned long long blocked;
	do
		CHECK(fgets(line, sizeof line, status));
	while (sscanf(line, "SigBlk: %llx", &blocked) != 1);
	fclose(status);
	return blocked;
}

static void our_thread_takes_only_faults(void)
{
	pid_t child;
	int socket = fork_peer(&child);
	struct endpoint self = connect_over(socket, open_first_device());
	/* With its peer in no verbs call, only a thread of ours can complete this. */
	for (int turn = 0; turn < 2; turn++) {
		if (turn == !child) {
			CHECK(post(&self, IBV_WR_RDMA_WRITE, 8) == 0);
			expect_success(self.send_cq);
		}
		meet(socket);
	}
	CHECK(count_entries("/proc/self/task") == 2);
	DIR *tasks = opendir("/proc/self/task");
	for (struct dirent *task; (task = readdir(tasks));) {
		if (task->d_name[0] == '.')
			continue;
		unsigned long long blocked = blocked_in(task->d_name);
		bool is_ours = atoi(task->d_name) != getpid();
		int others[] = { SIGINT, SIGTERM, SIGALRM, SIGCHLD, SIGPIPE, SIGUSR1, SIGPROF, SIGRTMIN, SIGRTMAX };
		for (size_t i = 0; i < sizeof others / sizeof *others; i++)
			CHECK((blocked >> (others[i] - 1) & 1) == is_ours);
		CHECK(!(blocked >> (SIGSEGV - 1) & 1) && !(blocked >> (SIGBUS - 1) & 1));
	}
	if (child)
		expect_clean_exit(child);
}

static void calls_survive_a_storm_of_signals(void)
{
	pid_t child;
	int socket = fork_peer(&child);
	tick_often(0);
	for (unsigned round = 0; round < 20; round++) {
		struct endpoint self = connect_over(socket, open_first_device());
		if (child) {
			fill(&self, BUFFER_SIZE, round);
			CHECK(post(&self, IBV_WR_RDMA_WRITE, BUFFER_SIZE) == 0);
			expect_success(self.send_cq);
		}
		meet(socket);
		expect_filled(&self, BUFFER_SIZE, round);
		destroy_endpoint(&self);
		CHECK(ibv_close_device(self.context) == 0);
	}
	CHECK(ticks > 0);
	if (child)
		expect_clean_exit(child);
}

static void neither_a_dead_peer_nor_a_dead_log_raises_sigpipe(void)
{
	pid_t child;
	int socket = fork_peer(&child), log[2];
	struct endpoint self = connect_over(socket, open_first_device());
	if (!child)
		raise(SIGKILL);
	CHECK(waitpid(child, NULL, 0) == child);
	CHECK(pipe(log) == 0 && close(log[0]) == 0 && dup2(log[1], STDERR_FILENO) == STDERR_FILENO);
	CHECK(signal(SIGPIPE, SIG_DFL) != SIG_ERR);
	CHECK(post(&self, IBV_WR_SEND, 0) == 0);
	CHECK(next_completion(self.send_cq).status != IBV_WC_SUCCESS);
	CHECK(ibv_modify_qp(self.qp, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_RTS }, IBV_QP_STATE) == EINVAL);
}

static int get_cq_event(struct endpoint *self)
{
	struct ibv_cq *cq;
	void *cq_context;
	return ibv_get_cq_event(self->channel, &cq, &cq_context);
}

static int get_async_event(struct endpoint *self)
{
	struct ibv_async_event event;
	return ibv_get_async_event(self->context, &event);
}

static struct endpoint a, b;

static void *send_after_some_ticks(void *unused)
{
	sigset_t all;
	sigfillset(&all);
	pthread_sigmask(SIG_BLOCK, &all, NULL);
	for (int until = ticks + 50; ticks < until;)
		usleep(1000);
	carry(&a, &b);
	return unused;
}

static void waits_behave_as_a_read_does(void)
{
	make_pair(open_first_device(), &a, &b);
	tick_often(0);
	CHECK_MINUS_ONE(get_cq_event(&b), EINTR);
	CHECK_MINUS_ONE(get_async_event(&b), EINTR);

	tick_often(SA_RESTART);
	pthread_t sender;
	CHECK(ibv_req_notify_cq(b.recv_cq, 0) == 0);
	CHECK(pthread_create(&sender, NULL, send_after_some_ticks, NULL) == 0);
	CHECK(get_cq_event(&b) == 0);
	CHECK(pthread_join(sender, NULL) == 0);

	CHECK(fcntl(b.channel->fd, F_SETFL, O_NONBLOCK) == 0 && fcntl(b.context->async_fd, F_SETFL, O_NONBLOCK) == 0);
	CHECK_MINUS_ONE(get_cq_event(&b), EAGAIN);
	CHECK_MINUS_ONE(get_async_event(&b), EAGAIN);
}

/* For a tracer, which sends SIGWINCH with each fcntl. */
static void one_signal_ends_a_wait_that_has_just_begun(void)
{
	make_pair(open_first_device(), &a, &b);
	CHECK(ibv_req_notify_cq(b.recv_cq, 0) == 0);
	CHECK(sigaction(SIGWINCH, &(struct sigaction){ .sa_handler = count_tick }, NULL) == 0);
	CHECK_MINUS_ONE(get_cq_event(&b), EINTR);
	CHECK(ticks == 1);
}

static void *wait_for_event(void *is_async)
{
	is_async ? get_async_event(&b) : get_cq_event(&b);
	return NULL;
}

static atomic_int waiter;

static bool is_waiting(int thread)
{
	char path[64];
	long call = -1;
	snprintf(path, sizeof path, "/proc/self/task/%d/syscall", thread);
	FILE *file = fopen(path, "r");
	CHECK(file);
	bool is_in_call = fscanf(file, "%ld", &call) == 1;
	fclose(file);
	return is_in_call && (call == SYS_fcntl || call == SYS_read);
}

static void *wait_to_be_cancelled(void *unused)
{
	CHECK(ibv_req_notify_cq(b.recv_cq, 0) == 0 && pthread_setcanceltype(PTHREAD_CANCEL_ASYNCHRONOUS, NULL) == 0);
	waiter = gettid();
	get_cq_event(&b);
	return unused;
}

/* The tracer holds the thread in the fcntl with which its spin begins. */
static void a_wait_that_has_just_begun_outlasts_its_channel_and_is_cancelled(void)
{
	struct ibv_context *context = open_first_device();
	make_pair(context, &a, &b);
	pthread_t thread;
	void *result;
	CHECK(pthread_create(&thread, NULL, wait_to_be_cancelled, NULL) == 0);
	while (!waiter || !is_waiting(waiter))
		usleep(1000);
	CHECK(ibv_close_device(context) == 0);
	CHECK(pthread_cancel(thread) == 0 && pthread_join(thread, &result) == 0 && result == PTHREAD_CANCELED);
}

static void *work_while_cancelled(void *finished)
{
	pthread_cancel(pthread_self());
	struct ibv_context *context = open_first_device();
	expect_working(context);
	CHECK(ibv_req_notify_cq(b.recv_cq, 0) == 0);
	carry(&a, &b);
	CHECK(ibv_dealloc_pd(a.pd) == EBUSY);
	CHECK(ibv_close_device(context) == 0);
	*(bool *)finished = true;
	pthread_testcancel();
	return NULL;
}

static void only_the_waits_are_cancellation_points(void)
{
	make_pair(open_first_device(), &a, &b);
	pthread_t thread;
	void *result;
	for (uintptr_t is_async = 0; is_async < 2; is_async++) {
		CHECK(pthread_create(&thread, NULL, wait_for_event, (void *)is_async) == 0);
		usleep(50000);
		CHECK(pthread_cancel(thread) == 0 && pthread_join(thread, &result) == 0 && result == PTHREAD_CANCELED);
	}
	bool finished = false;
	CHECK(pthread_create(&thread, NULL, work_while_cancelled, &finished) == 0);
	CHECK(pthread_join(thread, &result) == 0 && result == PTHREAD_CANCELED && finished);
	destroy_endpoint(&a);
	destroy_endpoint(&b);
}

int main(int argc, char **argv)
{
	return RUN_CASE(CASE(our_thread_takes_only_faults), CASE(calls_survive_a_storm_of_signals),
			CASE(neither_a_dead_peer_nor_a_dead_log_raises_sigpipe), CASE(waits_behave_as_a_read_does),
			CASE(one_signal_ends_a_wait_that_has_just_begun), CASE(only_the_waits_are_cancellation_points),
			CASE(a_wait_that_has_just_begun_outlasts_its_channel_and_is_cancelled));
}
