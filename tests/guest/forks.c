/* A host that forks, daemonises, closes its descriptors and execs. */
#include "endpoint.h"

static void expect_nothing_open(void)
{
	/* The standard streams, and the listing's own. */
	CHECK(count_entries("/proc/self/fd") == 4);
	CHECK(count_entries("/proc/self/task") == 1);
}

static void exec_and_expect_nothing_open(void)
{
	execl("/proc/self/exe", "forks", "expect_nothing_open", NULL);
	CHECK(!"exec");
}

static void nothing_opens_before_the_first_call(void)
{
	closefrom(3);
	exec_and_expect_nothing_open();
}

static void descriptors_close_on_exec(void)
{
	closefrom(3);
	struct endpoint a, b;
	make_pair(open_first_device(), &a, &b);
	carry(&a, &b);
	exec_and_expect_nothing_open();
}

static void a_daemon_starts_afresh(void)
{
	struct ibv_device **list = ibv_get_device_list(NULL);
	struct endpoint a, b;
	make_pair(ibv_open_device(list[0]), &a, &b);
	pid_t child;
	CHECK((child = fork()) >= 0);
	if (child) {
		expect_clean_exit(child);
		carry(&a, &b);
		return;
	}
	CHECK(setsid() > 0);
	closefrom(0);
	/* The numbers that were ours now belong to the daemon, and must stay its own. */
	enum { OWN = 32 };
	for (int fd = 0; fd < OWN; fd++)
		CHECK(open("/dev/null", O_RDWR) == fd);
	expect_working(ibv_open_device(list[0]));
	expect_working(a.context);
	destroy_endpoint(&a);
	CHECK(ibv_close_device(a.context) == 0);
	for (int fd = 0; fd < OWN; fd++)
		CHECK(read(fd, &(char){ 0 }, 1) == 0);
}

static void an_inherited_context_reaches_the_parent(void)
{
	struct ibv_context *context = open_first_device();
	expect_working(context);
	pid_t child;
	int socket = fork_peer(&child);
	struct endpoint self = connect_over(socket, context);
	CHECK(fcntl(context->async_fd, F_GETFD) == FD_CLOEXEC);
	if (child) {
		post_receive(&self, 100);
		expect_success(self.recv_cq);
		expect_filled(&self, 100, 7);
	} else {
		fill(&self, 100, 7);
		CHECK(post(&self, IBV_WR_SEND, 100) == 0);
		expect_success(self.send_cq);
	}
	meet(socket);
	if (child)
		expect_clean_exit(child);
}

static void inherited_objects_fail_and_can_be_destroyed(void)
{
	struct endpoint a, b;
	make_pair(open_first_device(), &a, &b);
	carry(&a, &b);
	pid_t child;
	CHECK((child = fork()) >= 0);
	if (child) {
		expect_clean_exit(child);
		carry(&b, &a);
		return;
	}
	/* The child's own objects may get the numbers that the inherited ones have. */
	struct endpoint c, d;
	make_pair(a.context, &c, &d);
	struct ibv_wc completion;
	struct ibv_cq *cq;
	void *cq_context;
	CHECK(post(&a, IBV_WR_SEND, 1) > 0);
	CHECK(ibv_poll_cq(a.send_cq, 1, &completion) < 0);
	CHECK(ibv_get_cq_event(a.channel, &cq, &cq_context) == -1);
	CHECK(ibv_reg_mr(a.pd, a.buffer, 1, 0) == NULL);
	struct ibv_qp_init_attr mixed = { .send_cq = a.send_cq, .recv_cq = c.recv_cq, .qp_type = IBV_QPT_RC };
	CHECK(ibv_create_qp(c.pd, &mixed) == NULL);
	destroy_endpoint(&a);
	destroy_endpoint(&b);
	carry(&c, &d);
	CHECK(ibv_close_device(a.context) == 0);
}

static void a_child_does_not_hide_its_parents_death(void)
{
	pid_t peer;
	int socket = fork_peer(&peer);
	struct endpoint self = connect_over(socket, open_first_device());
	CHECK(post(&self, IBV_WR_RDMA_WRITE, 0) == 0);
	expect_success(self.send_cq);
	meet(socket);
	if (!peer) {
		/* The grandchild lasts until the survivor has gone. */
		if (fork() == 0)
			_exit(read(socket, &(char){ 0 }, 1));
		raise(SIGKILL);
	}
	CHECK(waitpid(peer, NULL, 0) == peer);
	CHECK(post(&self, IBV_WR_RDMA_WRITE, 0) == 0);
	CHECK(next_completion(self.send_cq).status == IBV_WC_RETRY_EXC_ERR);
}

static void *churn(void *context)
{
	for (;;)
		CHECK(ibv_dealloc_pd(ibv_alloc_pd(context)) == 0);
}

static void a_fork_amid_verbs_calls_inherits_no_lock(void)
{
	struct ibv_context *context = open_first_device();
	pthread_t thread;
	CHECK(pthread_create(&thread, NULL, churn, context) == 0);
	for (int round = 0; round < 50; round++) {
		pid_t child = fork();
		if (child == 0)
			_exit(!ibv_alloc_pd(context) || ibv_close_device(context) || !open_first_device());
		expect_clean_exit(child);
	}
}

int main(int argc, char **argv)
{
	return RUN_CASE(CASE(expect_nothing_open), CASE(nothing_opens_before_the_first_call), CASE(descriptors_close_on_exec),
			CASE(a_daemon_starts_afresh), CASE(an_inherited_context_reaches_the_parent),
			CASE(inherited_objects_fail_and_can_be_destroyed), CASE(a_child_does_not_hide_its_parents_death),
			CASE(a_fork_amid_verbs_calls_inherits_no_lock));
}
