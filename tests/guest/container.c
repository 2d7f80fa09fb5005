/* container PROGRAM [ARG...]: runs it without the system calls for memory that a container's default filter refuses. */
#define _GNU_SOURCE
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#define REFUSE(call) \
	BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_##call, 0, 1), BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM)

int main(int argc, char **argv)
{
	struct sock_filter steps[] = {
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
		REFUSE(userfaultfd), REFUSE(io_uring_setup), REFUSE(mbind), REFUSE(get_mempolicy), REFUSE(set_mempolicy),
		REFUSE(move_pages), REFUSE(process_vm_readv), REFUSE(process_vm_writev), REFUSE(ptrace), REFUSE(kcmp),
		REFUSE(pidfd_getfd), REFUSE(unshare), REFUSE(bpf), REFUSE(perf_event_open),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
	};
	struct sock_fprog filter = { sizeof steps / sizeof *steps, steps };
	if (argc > 1 && prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 && prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter) == 0)
		execvp(argv[1], argv + 1);
	perror("container");
	return 125;
}
