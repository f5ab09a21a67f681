#!/bin/sh
# sbatch job.sh PROGRAM...: stops unless each rank is protected, and sums the job up.
srun ummunotify run --require --report verdicts-%j.jsonl "$@"
status=$?
ummunotify report "verdicts-$SLURM_JOB_ID.jsonl"
exit $status
