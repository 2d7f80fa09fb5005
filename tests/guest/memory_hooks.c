/* A library that switches on the memory hooks of UCX, or with -DLIBFABRIC of libfabric, before the program starts. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <rdma/fabric.h>
#include <rdma/fi_domain.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#ifndef LIBFABRIC
int ucm_set_event_handler(int events, int priority, void (*handler)(void), void *argument);

static void ignore(void) {}

static int install(void) { return ucm_set_event_handler(1 << 17 /* UCM_EVENT_VM_UNMAPPED */, 0, ignore, NULL); }
#else
/* The hooks come with the first domain's registration cache. */
static int install(void)
{
	struct fi_info *hints = fi_allocinfo(), *info;
	struct fid_fabric *fabric;
	struct fid_domain *domain;
	hints->fabric_attr->prov_name = strdup("verbs");
	hints->ep_attr->type = FI_EP_MSG;
	hints->mode = ~0;
	hints->domain_attr->mr_mode = ~3;
	return fi_getinfo(FI_VERSION(1, 9), "127.0.0.1", NULL, FI_SOURCE, hints, &info) ||
	       fi_fabric(info->fabric_attr, &fabric, NULL) || fi_domain(fabric, info, &domain, NULL);
}
#endif

/* Both overwrite the start of the function that they find, which must be libc's. */
static int is_hooked(void)
{
	const char *function = dlsym(dlopen("libc.so.6", RTLD_NOW), "munmap");
	char on_disk[8];
	Dl_info libc;
	int file = dladdr(function, &libc) ? open(libc.dli_fname, O_RDONLY | O_CLOEXEC) : -1;
	return pread(file, on_disk, sizeof on_disk, function - (char *)libc.dli_fbase) == sizeof on_disk &&
	       memcmp(on_disk, function, sizeof on_disk) != 0;
}

__attribute__((constructor)) static void hook(void)
{
	if (install() || !is_hooked()) {
		fputs("libc's munmap has not been hooked\n", stderr);
		exit(1);
	}
}
