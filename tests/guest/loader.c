/* Finds the libraries at run time, as NCCL does, and is linked with neither.
 *
 *   loader                  lists the devices through dlopen and dlvsym
 *   loader LIBRARY NAME@VERSION...   looks each symbol up
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <err.h>
#include <stdio.h>
#include <string.h>

static void *load(const char *name)
{
	void *library = dlopen(name, RTLD_NOW);
	if (!library)
		errx(1, "%s", dlerror());
	return library;
}

static void *find(void *library, const char *name, const char *version)
{
	void *symbol = dlvsym(library, name, version);
	if (!symbol)
		errx(1, "%s", dlerror());
	return symbol;
}

static void list_devices(void)
{
	void *verbs = load("libibverbs.so");
	void **(*get_list)(int *) = find(verbs, "ibv_get_device_list", "IBVERBS_1.1");
	const char *(*get_name)(void *) = find(verbs, "ibv_get_device_name", "IBVERBS_1.1");
	/* Our code must stay mapped, since a thread of ours may be running it. */
	dlclose(verbs);
	for (void **device = get_list(NULL); *device; device++)
		puts(get_name(*device));
}

int main(int argc, char **argv)
{
	if (argc == 1)
		list_devices();
	for (int i = 2; i < argc; i++) {
		char *name = strsep(&argv[i], "@");
		find(load(argv[1]), name, argv[i]);
	}
	return 0;
}
