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

/* As in src/spank.rs. What the present context lacks stays 0. */
struct items {
	const char *command;
	char **arguments, **environment, **task_arguments;
	gid_t *groups;
	int argument_count, task_argument_count, group_count, task;
	uint32_t job, step, node, local_tasks;
	uid_t user;
	gid_t group;
	bool is_remote, is_batch, is_extern;
};

void ummunotify_rs_hook(int hook, spank_t spank, const struct items *items);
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

static int call(int hook, spank_t spank, int argc, char **argv)
{
	struct items it = { .command = COMMAND, .arguments = argv, .argument_count = argc };

	it.is_remote = spank_remote(spank) == 1;
	spank_get_item(spank, S_JOB_ID, &it.job);
	spank_get_item(spank, S_JOB_STEPID, &it.step);
	it.is_batch = it.step == SLURM_BATCH_SCRIPT;
	it.is_extern = it.step == SLURM_EXTERN_CONT;
	if (it.is_remote) {
		if (spank_get_item(spank, S_JOB_UID, &it.user) || spank_get_item(spank, S_JOB_GID, &it.group))
			return 0;
		spank_get_item(spank, S_JOB_SUPPLEMENTARY_GIDS, &it.groups, &it.group_count);
		spank_get_item(spank, S_JOB_ENV, &it.environment);
		spank_get_item(spank, S_JOB_ARGV, &it.task_argument_count, &it.task_arguments);
		spank_get_item(spank, S_JOB_NODEID, &it.node);
		spank_get_item(spank, S_JOB_LOCAL_TASK_COUNT, &it.local_tasks);
		spank_get_item(spank, S_TASK_ID, &it.task);
	}
	ummunotify_rs_hook(hook, spank, &it);
	return 0;
}

/* The numbers are those of Hook in src/spank.rs. */
#define HOOK(name, number) \
	int slurm_spank_##name(spank_t spank, int argc, char **argv) { return call(number, spank, argc, argv); }
HOOK(init_post_opt, 0)
HOOK(local_user_init, 1)
HOOK(task_init, 2)
HOOK(task_exit, 3)
HOOK(exit, 4)
