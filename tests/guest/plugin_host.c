/* Loads `plugin.c`, which brings the libraries with it unless they are preloaded.
 *
 *   plugin_host PLUGIN        loads and unloads it a few times
 *   plugin_host PLUGIN CASE   calls that function of it
 */
#include <dlfcn.h>
#include <err.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

static void (*before_fork)(void), (*after_fork)(void);

static void before(void)
{
	before_fork();
}

static void after(void)
{
	after_fork();
}

static void *found(void *thing)
{
	if (!thing)
		errx(1, "%s", dlerror());
	return thing;
}

int main(int argc, char **argv)
{
	if (argc == 2) {
		setenv("PROBE", "1", 1);
		for (int round = 0; round < 3; round++)
			dlclose(found(dlopen(argv[1], RTLD_NOW)));
		return 0;
	}
	if (strstr(argv[2], "fork"))
		pthread_atfork(before, after, after);
	void *plugin = found(dlopen(argv[1], RTLD_NOW));
	before_fork = found(dlsym(plugin, "before_fork"));
	after_fork = found(dlsym(plugin, "after_fork"));
	((void (*)(void))found(dlsym(plugin, argv[2])))();
	return 0;
}
