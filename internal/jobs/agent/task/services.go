package task

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"strings"

	pb "github.com/muster/muster/proto/muster/v1"
)

const (
	// TensorBoard takes no token, so it listens where only this machine can reach it.
	tensorBoardHost    = "127.0.0.1"
	tensorBoardCommand = `tensorboard --logdir "$MUSTER_SERVICE_LOG_DIR" --host ` + tensorBoardHost +
		` --port "$MUSTER_SERVICE_PORT"`
	// The rest of a failure is in the service's log.
	maxServiceFailureBytes = 256
)

// startServices starts the services that run on this node. A service that fails does not fail the job.
func (t *task) startServices(ctx context.Context) {
	services := t.spec.GetServices()
	for _, name := range slices.Sorted(maps.Keys(services)) {
		service := services[name]
		if t.NodeRank != 0 && !service.GetAllNodes() {
			continue
		}
		listed := &pb.ServiceAddress{Name: name, Type: service.GetType()}
		ended := func(err error) {
			t.Update(func(*pb.TaskStatus) { listed.Failure = clip(err.Error(), maxServiceFailureBytes) })
		}
		port, err := t.allocate(service.GetPort())
		var g *group
		if err == nil {
			listed.Address = hostPort(t.address(), port)
			if isDefaultTensorBoard(service) {
				listed.Address = hostPort(tensorBoardHost, port)
			}
			g, err = t.start(t.serviceProcess(name, service, port))
		}
		t.Update(func(s *pb.TaskStatus) { s.Services = append(s.Services, listed) })
		if err != nil {
			ended(err)
			continue
		}
		go func() {
			// A service that exits with status 0 may have left a daemon running.
			if exit, ok := errors.AsType[exitError](g.wait(ctx)); ok && ctx.Err() == nil {
				ended(exit)
			}
		}()
	}
}

func isDefaultTensorBoard(service *pb.JobService) bool {
	return service.GetCommand() == "" && strings.EqualFold(service.GetType(), "tensor_board")
}

func (t *task) serviceProcess(name string, service *pb.JobService, port uint32) process {
	command := service.GetCommand()
	if isDefaultTensorBoard(service) {
		command = tensorBoardCommand
	}
	return process{
		name: "service " + name, log: t.Workspace.ServiceLog(name),
		command: t.isolated(shell(cmp.Or(t.expand(command), "echo the service has no command; exit 1"))),
		env: []string{
			setting("MUSTER_SERVICE_PORT", port),
			setting("MUSTER_SERVICE_LOG_DIR", cmp.Or(t.expand(service.GetLogDir()), t.Workspace.TensorBoard())),
		},
	}
}
