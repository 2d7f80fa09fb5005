/* Prints what libc's signal functions do and report, which must be the same with and without us. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <unistd.h>

#pragma GCC diagnostic ignored "-Wdeprecated-declarations"

static struct sigaction before;

static void first(int signal)
{
	printf("first got %d\n", signal);
}

static void chaining(int signal, siginfo_t *info, void *context)
{
	printf("chaining got %d with code %d\n", signal, info->si_code);
	before.sa_flags & SA_SIGINFO ? before.sa_sigaction(signal, info, context) : before.sa_handler(signal);
}

static long name_of(void *handler)
{
	return handler == first ? 100 : handler == chaining ? 200 : (long)handler;
}

static void show(const char *call, int signal, long result)
{
	struct sigaction now = { 0 };
	sigset_t blocked;
	int error = errno, failed = sigaction(signal, NULL, &now);
	sigprocmask(SIG_BLOCK, NULL, &blocked);
	printf("%s on %d: %ld, errno %d; then %d, handler %ld, flags %#x, mask %#lx, blocked %d\n", call, signal,
	       name_of((void *)result), error, failed, name_of(now.sa_handler), now.sa_flags, now.sa_mask.__val[0],
	       sigismember(&blocked, signal));
	errno = 0;
}

#define SHOW(call) show(#call, number, (long)(call))

static int reset_in_vfork_child(int number)
{
	if (vfork() == 0)
		_exit(signal(number, SIG_DFL) != first);
	return 0;
}

static void try(int number)
{
	int (*libcs_sigaction)(int, struct sigaction *, struct sigaction *) = dlsym(dlopen("libc.so.6", RTLD_LAZY), "sigaction");
	struct sigaction chain = { .sa_sigaction = chaining, .sa_flags = SA_SIGINFO | SA_ONSTACK | SA_NODEFER };
	sigaddset(&chain.sa_mask, SIGHUP);
	SHOW(signal(number, SIG_ERR));
	SHOW(signal(number, first));
	SHOW(siginterrupt(number, 1));
	SHOW(ssignal(number, first));
	SHOW(siginterrupt(number, 0));
	SHOW(sigset(number, SIG_HOLD));
	SHOW(sigset(number, first));
	if (sigaction(number, &chain, &before) != 0)
		return;
	SHOW(raise(number));
	SHOW(sigaction(number, &before, NULL));
	SHOW(reset_in_vfork_child(number));
	/* As a runtime does that makes its own system calls. */
	SHOW(libcs_sigaction(number, &chain, &before));
	SHOW(raise(number));
	SHOW(sigaction(number, &before, NULL));
	SHOW(sysv_signal(number, first));
	SHOW(raise(number));
	SHOW(sigignore(number));
	SHOW(raise(number));
}

int main(void)
{
	int numbers[] = { SIGINT, SIGSEGV, SIGRTMAX, SIGKILL, 0, 32, 65, -1 };
	for (size_t i = 0; i < sizeof numbers / sizeof *numbers; i++)
		try(numbers[i]);
	return 0;
}
