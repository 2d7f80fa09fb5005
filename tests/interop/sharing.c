/* Processes that share one UDP port, and come, stop and die in any order. */
#include "../guest/endpoint.h"

#include <net/if.h>
#include <stddef.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/un.h>

enum { CROWD = 63, LENGTH = 20000 };

/* A child that only serves, and our end of the connection to it. */
struct member {
	pid_t pid;
	int socket;
	struct endpoint link;
};

static void start(struct member *member)
{
	member->socket = fork_peer(&member->pid);
	if (member->pid)
		return;
	meet(member->socket);
	connect_over(member->socket, open_first_device());
	for (;;)
		pause();
}

/* Lets all of them open the port at the same moment. */
static void connect_all(struct member *members, int count, struct ibv_context *context)
{
	for (int i = 0; i < count; i++)
		meet(members[i].socket);
	for (int i = 0; i < count; i++)
		members[i].link = connect_over(members[i].socket, context);
}

static void expect_reachable(struct member *member)
{
	static unsigned seed;
	struct endpoint *link = &member->link;
	fill(link, LENGTH, ++seed);
	CHECK(post(link, IBV_WR_RDMA_WRITE, LENGTH) == 0);
	expect_success(link->send_cq);
	memset(link->buffer, 0, LENGTH);
	CHECK(post(link, IBV_WR_RDMA_READ, LENGTH) == 0);
	expect_success(link->send_cq);
	expect_filled(link, LENGTH, seed);
}

static void stop(const struct member *member)
{
	CHECK(kill(member->pid, SIGSTOP) == 0 && waitpid(member->pid, NULL, WUNTRACED) == member->pid);
}

static void resume(const struct member *member)
{
	CHECK(kill(member->pid, SIGCONT) == 0);
}

static void end(struct member *member)
{
	CHECK(kill(member->pid, SIGKILL) == 0 && waitpid(member->pid, NULL, 0) == member->pid);
	close(member->socket);
	destroy_endpoint(&member->link);
}

static void a_crowd_starts_at_once_and_outlives_any_member(void)
{
	static struct member crowd[CROWD];
	CHECK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){ 1024, 1024 }) == 0);
	struct ibv_context *context = open_first_device();
	for (int i = 0; i < CROWD; i++)
		start(&crowd[i]);
	connect_all(crowd, CROWD, context);
	for (int round = 0; round < 6; round++) {
		/* Ten die at once, the rest are tried, and ten take their places. */
		struct member *victims = crowd + round * 10;
		for (int i = 0; i < 10; i++)
			end(&victims[i]);
		for (struct member *member = crowd; member < crowd + CROWD; member++)
			if (member < victims || member >= victims + 10)
				expect_reachable(member);
		for (int i = 0; i < 10; i++)
			start(&victims[i]);
		connect_all(victims, 10, context);
	}
	/* With all others stopped, nobody forwards what the kernel steers wrongly. */
	for (int i = 0; i < CROWD; i++)
		stop(&crowd[i]);
	for (int i = 0; i < CROWD; i++) {
		resume(&crowd[i]);
		expect_reachable(&crowd[i]);
		stop(&crowd[i]);
	}
	for (int i = 0; i < CROWD; i++)
		end(&crowd[i]);
	expect_working(context);
}

static void newcomers_need_no_answer_from_stopped_members(void)
{
	/* The first two hold the port before we do, and connect to nobody. */
	pid_t elders[2];
	for (int i = 0; i < 2; i++) {
		int socket = fork_peer(&elders[i]);
		if (!elders[i]) {
			make_endpoint(open_first_device());
			raise(SIGSTOP);
			expect_working(open_first_device());
			exit(0);
		}
		CHECK(waitpid(elders[i], NULL, WUNTRACED) == elders[i]);
		close(socket);
	}
	struct member members[2];
	start(&members[0]);
	start(&members[1]);
	connect_all(members, 2, open_first_device());
	expect_reachable(&members[0]);
	expect_reachable(&members[1]);

	/* The kernel now moves a socket whose owner is stopped. */
	stop(&members[1]);
	CHECK(kill(elders[0], SIGKILL) == 0 && waitpid(elders[0], NULL, 0) == elders[0]);
	expect_reachable(&members[0]);
	resume(&members[1]);
	expect_reachable(&members[1]);

	CHECK(kill(elders[1], SIGCONT) == 0);
	expect_clean_exit(elders[1]);
	for (int i = 0; i < 2; i++) {
		expect_reachable(&members[i]);
		end(&members[i]);
	}
}

static void a_successor_gets_nothing_that_was_meant_for_the_dead(void)
{
	struct ibv_context *context = open_first_device();
	struct member dead, successor;
	start(&dead);
	connect_all(&dead, 1, context);
	stop(&dead);
	fill(&dead.link, LENGTH, 1);
	CHECK(post(&dead.link, IBV_WR_SEND, LENGTH) == 0);
	CHECK(kill(dead.pid, SIGKILL) == 0);
	start(&successor);
	connect_all(&successor, 1, context);
	CHECK(next_completion(dead.link.send_cq).status == IBV_WC_RETRY_EXC_ERR);
	expect_reachable(&successor);
	end(&successor);
}

static void a_few_talk(void)
{
	struct member members[6];
	for (int i = 0; i < 6; i++)
		start(&members[i]);
	connect_all(members, 6, open_first_device());
	for (int i = 0; i < 6; i++)
		expect_reachable(&members[i]);
	for (int i = 0; i < 6; i++)
		end(&members[i]);
}

static void expect_refusal(void)
{
	struct ibv_context *context = open_first_device();
	struct ibv_cq *cq = ibv_create_cq(context, 1, NULL, NULL, 0);
	struct ibv_qp_init_attr wanted = { .send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_RC };
	CHECK_NULL(ibv_create_qp(ibv_alloc_pd(context), &wanted), EADDRINUSE);
}

static void hold_the_port(void)
{
	make_endpoint(open_first_device());
	CHECK(puts("holding") > 0 && fflush(stdout) == 0);
	pause();
}

/* Stands in for a later release, in slot 7. */
static void another_version_is_refused(void)
{
	struct sockaddr_un name = { .sun_family = AF_UNIX };
	int length = sprintf(name.sun_path + 1, "nicless/roce/%u/%s/7", if_nametoindex("lo"), getenv("NICLESS_UDP_PORT"));
	int listener = socket(AF_UNIX, SOCK_SEQPACKET, 0);
	CHECK(bind(listener, (void *)&name, offsetof(struct sockaddr_un, sun_path) + 1 + length) == 0 && listen(listener, 1) == 0);
	pid_t child;
	fork_peer(&child);
	if (!child) {
		expect_refusal();
		exit(0);
	}
	CHECK(write(accept(listener, NULL, NULL), "\x63 hello", 7) == 7);
	expect_clean_exit(child);
}

int main(int argc, char **argv)
{
	return RUN_CASE(CASE(a_crowd_starts_at_once_and_outlives_any_member), CASE(newcomers_need_no_answer_from_stopped_members),
			CASE(a_successor_gets_nothing_that_was_meant_for_the_dead), CASE(a_few_talk), CASE(expect_refusal),
			CASE(hold_the_port), CASE(another_version_is_refused));
}
