/*
 * All of the plugin that needs Slurm's headers: its release, the hooks' names, and the items' numbers.
 * No hook reports a failure, which would end the job or drain the node.
 */
#include <slurm/slurm.h>
#include <slurm/spank.h>

#if SLURM_VERSION_NUMBER < SLURM_VERSION_NUM(23, 11, 0)
#error "the plugin needs Slurm 23.11 or later: with an older one, use the task prolog"
#endif

SPANK_PLUGIN(ummunotify, 1)

/* As in src/spank.rs. */
struct task {
	const char *command, *preload;
	char **environment, **arguments;
	int argument_count, number;
	uint32_t node;
};

void ummunotify_rs_check_arguments(int argc, char **argv);
void ummunotify_rs_start_task(spank_t spank, int argc, char **argv, const struct task *task);
bool ummunotify_rs_choose(const char *value);

static int choose(int number, const char *value, int is_remote)
{
	(void)number, (void)is_remote;
	if (value && ummunotify_rs_choose(value))
		return 0;
	slurm_error("--ummunotify takes on, off or require");
	return -1;
}

int slurm_spank_init(spank_t spank, int argc, char **argv)
{
	static struct spank_option option = {
		"ummunotify", "on|off|require", "Keep the job's registration caches fresh", 1, 0, choose
	};

	(void)argc, (void)argv;
	spank_option_register(spank, &option);
	return 0;
}

int slurm_spank_init_post_opt(spank_t spank, int argc, char **argv)
{
	if (spank_remote(spank) != 1)
		ummunotify_rs_check_arguments(argc, argv);
	return 0;
}

int slurm_spank_task_init(spank_t spank, int argc, char **argv)
{
	struct task task = { .command = COMMAND, .preload = PRELOAD };
	uint32_t step = 0;

	spank_get_item(spank, S_JOB_STEPID, &step);
	spank_get_item(spank, S_JOB_ENV, &task.environment);
	spank_get_item(spank, S_JOB_ARGV, &task.argument_count, &task.arguments);
	spank_get_item(spank, S_JOB_NODEID, &task.node);
	spank_get_item(spank, S_TASK_ID, &task.number);
	if (step != SLURM_EXTERN_CONT)
		ummunotify_rs_start_task(spank, argc, argv, &task);
	return 0;
}
