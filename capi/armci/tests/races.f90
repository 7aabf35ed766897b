! The ways of races.c that go through each of MPI's three Fortran bindings.

subroutine fortran_barrier() bind(c)
  implicit none
  include 'mpif.h'
  integer :: error
  call mpi_barrier(mpi_comm_world, error)
end subroutine

subroutine fortran_message() bind(c)
  use mpi
  implicit none
  integer :: me, word, request, error
  word = 0
  call mpi_comm_rank(mpi_comm_world, me, error)
  if (me == 0) call mpi_send(word, 1, mpi_integer, 1, 9, mpi_comm_world, error)
  if (me == 1) call mpi_irecv(word, 1, mpi_integer, mpi_any_source, 9, mpi_comm_world, request, error)
  if (me == 1) call mpi_wait(request, mpi_status_ignore, error)
end subroutine

subroutine f08_allreduce() bind(c)
  use mpi_f08
  implicit none
  integer :: mine, total
  mine = 1
  call mpi_allreduce(mine, total, 1, mpi_integer, mpi_sum, mpi_comm_world)
end subroutine
