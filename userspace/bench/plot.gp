# gnuplot -c plot.gp DATA: draws the gain from caching, as SVG on standard output.
set terminal svg size 680,380 font "sans-serif,13" background "white"
set title "A whole RDMA write on Soft-RoCE"
set xlabel "buffer size"
set ylabel "instructions"
set logscale x 4
set logscale y
set format x "%.0b %BB"
set format y "10^{%T}"
set grid
set key top left Left reverse
plot ARG1 using 1:2 with linespoints lw 2 pt 7 lc "#d55e00" title "registered for each transfer", \
     ARG1 using 1:3 with linespoints lw 2 pt 5 lc "#0072b2" title "cached"
