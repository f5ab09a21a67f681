/* Prints one variable. It stands for any dynamic program of an image. */
#include <stdio.h>
#include <stdlib.h>

int main(int argc, char **argv)
{
	return argc != 2 || !getenv(argv[1]) || puts(getenv(argv[1])) < 0;
}
