/* Runs each test in a process group of its own, under a watchdog. See README.md. */
#include "suite.h"

enum { MAX_TESTS = 128, SKIPPED = 77, WATCHDOG_S = 150 };

static struct test_case tests[MAX_TESTS];
static int test_count;
const char *own_ipv4 = "127.0.0.1", *own_ipv6 = "::1";
int many = 1000;

void add_test(const char *name, void (*run)(void))
{
	CHECK(test_count < MAX_TESTS);
	tests[test_count++] = (struct test_case){ name, run };
}

void skip(const char *why)
{
	fprintf(stderr, "skipping: %s\n", why);
	_exit(SKIPPED);
}

void expect_equal(const char *file, int line, const char *what, long long actual, long long expected)
{
	if (actual == expected)
		return;
	fprintf(stderr, "%s:%d: %s is %lld, not %lld (errno: %m)\n", file, line, what, actual, expected);
	_exit(1);
}

static int run_isolated(const struct test_case *test)
{
	pid_t child = fork();
	CHECK(child >= 0);
	if (!child) {
		setpgid(0, 0);
		alarm(WATCHDOG_S);
		test->run();
		exit(0);
	}
	/* The child stays a zombie until its helpers are killed, so that the group's number is still its own. */
	siginfo_t end;
	CHECK(waitid(P_PID, child, &end, WEXITED | WNOWAIT) == 0);
	kill(-child, SIGKILL);
	CHECK(waitpid(child, NULL, 0) == child);
	return end.si_code == CLD_EXITED ? end.si_status : 128 + end.si_status;
}

static bool is_chosen(const char *name, char **patterns)
{
	bool chosen = !*patterns;
	for (; *patterns; patterns++)
		chosen |= strstr(name, *patterns) != NULL;
	return chosen;
}

int main(int argc, char **argv)
{
	for (int option; (option = getopt(argc, argv, "4:6:n:")) != -1;) {
		if (option == '4')
			own_ipv4 = optarg;
		else if (option == '6')
			own_ipv6 = optarg;
		else if (option != 'n' || (many = atoi(optarg)) < 1)
			return fprintf(stderr, "usage: %s [-4 ADDRESS] [-6 ADDRESS] [-n CONNECTIONS] [NAME...]\n", *argv), 2;
	}
	setlinebuf(stdout);
	int passed = 0, failed = 0, skipped = 0;
	for (struct test_case *test = tests; test < tests + test_count; test++) {
		if (!is_chosen(test->name, argv + optind))
			continue;
		int status = run_isolated(test);
		++*(status == 0 ? &passed : status == SKIPPED ? &skipped : &failed);
		if (status == 0 || status == SKIPPED)
			printf("%s %s\n", status ? "skip" : "ok  ", test->name);
		else
			printf("FAIL %s (status %d)\n", test->name, status);
	}
	printf("suite: %d passed, %d failed, %d skipped\n", passed, failed, skipped);
	return failed != 0;
}
