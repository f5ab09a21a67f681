! An ordinary Fortran program for two images. Its deallocations trim the heap, and Open MPI's cache
! does not see that.
program coarrays
  implicit none
  real(8), allocatable :: field(:)[:], halo(:)
  integer :: step, other, cells, wrong

  other = 3 - this_image()
  wrong = 0
  do step = 1, 6
    cells = 20000 + 9000*mod(step, 3)
    allocate(field(cells)[*], halo(cells))
    field = step + this_image()
    sync all
    halo(:) = field(:)[other]
    if (any(halo /= step + other)) wrong = wrong + 1
    call co_sum(halo)
    if (any(halo /= 2*step + 3)) wrong = wrong + 1
    sync all
    deallocate(field, halo)
  end do
  print *, 'image', this_image(), 'is ', merge('right', 'WRONG', wrong == 0)
end program
