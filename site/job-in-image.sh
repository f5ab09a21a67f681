#!/bin/sh
# sbatch job-in-image.sh IMAGE PROGRAM...: protects a program in an image that has nothing of ours.
srun ummunotify run apptainer exec "$@"
