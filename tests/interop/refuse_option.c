/*
 * refuse_option LEVEL NAME ERRNO PROGRAM [ARG...]: runs it with one socket option out of reach, as
 * on a kernel that lacks it. With ERRNO 0 the option is ignored, as a cap on a buffer's size would.
 */
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#define UNLESS(field, value, skip)                                                \
	BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, field)), \
	BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, value, 0, skip)

int main(int argc, char **argv)
{
	if (argc < 5)
		return 125;
	struct sock_filter steps[] = {
		UNLESS(nr, SYS_setsockopt, 5),
		UNLESS(args[1], atoi(argv[1]), 3),
		UNLESS(args[2], atoi(argv[2]), 1),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | atoi(argv[3])),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
	};
	prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
	if (prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){ sizeof steps / sizeof *steps, steps }) == 0)
		execvp(argv[4], argv + 4);
	perror("refuse_option");
	return 125;
}
