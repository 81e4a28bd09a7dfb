package eggroll

import (
	"context"

	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/security/auth"
	eggrollpb "github.com/muster/muster/proto/eggroll"
)

const (
	gpuResource  = "VGPU_CORE"
	cpuResource  = "VCPU_CORE"
	nodeCheck    = "nodeCheck"
	clusterCheck = "clusterCheck"
)

// checkResources counts the free resources on the nodes that accept jobs.
func (j *jobs) checkResources(ctx context.Context,
	req *eggrollpb.CheckResourceEnoughRequest) (*eggrollpb.CheckResourceEnoughResponse, error) {
	kind, check := req.GetResourceType(), req.GetCheckType()
	switch {
	case kind != gpuResource && kind != cpuResource:
		return nil, invalid("resource_type is %.80q, and must be %s or %s", kind, gpuResource, cpuResource)
	case check != nodeCheck && check != clusterCheck:
		return nil, invalid("check_type is %.80q, and must be %s or %s", check, nodeCheck, clusterCheck)
	}
	resp, err := auth.Do(ctx, j.backend, ops.ListNodes())
	if err != nil {
		return nil, err
	}
	cluster := &eggrollpb.ServerCluster{Name: "muster"}
	free := map[string]int64{}
	for _, use := range resp.GetJobs().GetNodes() {
		spec := use.GetNode().GetSpec()
		node := &eggrollpb.ServerNode{
			Id: nodeID(spec.GetName()), Name: spec.GetName(), Endpoint: &eggrollpb.Endpoint{Host: spec.GetAddress()},
			NodeType: "NODE_MANAGER", Status: "HEALTHY",
			Resources: []*eggrollpb.Resource{
				resource(gpuResource, spec.GetGpus(), use.GetFreeGpus()),
				resource(cpuResource, spec.GetCpus(), use.GetFreeCpus()),
			},
		}
		cluster.ServerNodes = append(cluster.ServerNodes, node)
		if use.GetNode().GetLease() == 0 {
			node.Status = "LOSS"
		} else if !use.GetNode().GetDraining() {
			here := int64(use.GetFreeGpus())
			if kind == cpuResource {
				here = int64(use.GetFreeCpus())
			}
			free[nodeCheck] = max(free[nodeCheck], here)
			free[clusterCheck] += here
		}
	}
	return &eggrollpb.CheckResourceEnoughResponse{
		IsEnough: free[check] >= req.GetRequiredResourceCount(), ClusterInfo: cluster,
	}, nil
}

func resource(kind string, total, free uint32) *eggrollpb.Resource {
	taken := int64(total) - int64(free)
	return &eggrollpb.Resource{Type: kind, Total: int64(total), Used: taken, Allocated: taken}
}
