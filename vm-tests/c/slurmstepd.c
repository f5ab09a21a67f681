/*
 * slurmstepd PLUGIN PROGRAM...: a stand-in for Slurm, which calls the plugin's hooks and starts one task.
 * PLUGSTACK has the plugin's arguments, OPTION the value of --ummunotify, and NODE and TASK its place. The
 * task gets JOB_PRELOAD as its LD_PRELOAD. With IMAGE, it moves into that folder first, as Pyxis does.
 */
#include "check.h"
#include <dlfcn.h>
#include <slurm/spank.h>
#include <stdarg.h>
#include <string.h>

static char *words[64];
static int count, is_remote;
static struct spank_option *option;

static int number(const char *name)
{
	return atoi(getenv(name) ?: "0");
}

spank_err_t spank_get_item(spank_t spank, spank_item_t item, ...)
{
	va_list list;

	va_start(list, item);
	if (item == S_JOB_ENV) {
		*va_arg(list, char ***) = environ;
	} else if (item == S_JOB_ARGV) {
		*va_arg(list, int *) = count;
		*va_arg(list, char ***) = words;
	} else {
		*va_arg(list, int *) = item == S_JOB_NODEID ? number("NODE") : item == S_TASK_ID ? number("TASK") : 0;
	}
	va_end(list);
	return ESPANK_SUCCESS;
}

spank_err_t spank_prepend_task_argv(spank_t spank, int more, const char **first)
{
	memmove(words + more, words, count * sizeof(*words));
	for (int at = 0; at < more; at++)
		words[at] = strdup(first[at]);
	count += more;
	return ESPANK_SUCCESS;
}

spank_err_t spank_setenv(spank_t spank, const char *name, const char *value, int replaces) { return setenv(name, value, replaces); }
spank_err_t spank_unsetenv(spank_t spank, const char *name) { return unsetenv(name); }
spank_err_t spank_option_register(spank_t spank, struct spank_option *it) { return option = it, ESPANK_SUCCESS; }
int spank_remote(spank_t spank) { return is_remote; }

void slurm_spank_log(const char *format, ...)
{
	va_list list;

	va_start(list, format);
	vfprintf(stderr, format, list);
	va_end(list);
	fputc('\n', stderr);
}
void slurm_error(const char *format, ...) __attribute__((alias("slurm_spank_log")));

int main(int argc, char **argv)
{
	const char *hooks[] = { "slurm_spank_init", "slurm_spank_init_post_opt", "slurm_spank_task_init" };
	char *arguments[8] = { strtok(strdup(getenv("PLUGSTACK") ?: ""), " ") };
	void *plugin = dlopen(argv[1], RTLD_NOW);
	int argument_count = 0;

	CHECK(plugin && argc < 32);
	while (arguments[argument_count])
		arguments[++argument_count] = strtok(NULL, " ");
	memcpy(words, argv + 2, (count = argc - 2) * sizeof(*words));
	if (getenv("JOB_PRELOAD"))
		setenv("LD_PRELOAD", getenv("JOB_PRELOAD"), 1);
	for (int at = 0; at < 3; at++) {
		is_remote = at == 2;
		CHECK(!is_remote || !getenv("IMAGE") || (!chroot(getenv("IMAGE")) && !chdir("/")));
		CHECK(!((spank_f *)dlsym(plugin, hooks[at]))(NULL, argument_count, arguments));
		if (at == 0 && getenv("OPTION") && option->cb(0, getenv("OPTION"), 0))
			return 2;
	}
	execvp(words[0], words);
	return 127;
}
