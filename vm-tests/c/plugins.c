/*
 * plugins local|deepbind SCENE LIBRARY...: loads each library privately, as Python loads a module,
 * and then runs each one's main.
 */
#include "check.h"
#include <dlfcn.h>
#include <string.h>

int main(int argc, char **argv)
{
	int flags = RTLD_LAZY | RTLD_LOCAL | (strcmp(argv[1], "deepbind") ? 0 : RTLD_DEEPBIND);
	int (*mains[argc])(int, char **);

	for (int i = 3; i < argc; i++) {
		void *library = dlopen(argv[i], flags);

		CHECK(library || !puts(dlerror()));
		mains[i] = dlsym(library, "main");
	}
	for (int i = 3; i < argc; i++)
		CHECK(mains[i](*argv[2] ? 2 : 1, argv + 1) == 0);
	return 0;
}
