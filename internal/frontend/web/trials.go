package web

import (
	"context"
	"net/url"
	"slices"
	"strings"

	"github.com/muster/muster/internal/api/backend"
	"github.com/muster/muster/internal/registry/trial"
	"github.com/muster/muster/internal/util/lists"
	pb "github.com/muster/muster/proto/muster/v1"
)

const (
	trialsPerPage  = 25
	workersPerPage = 100
	// maxTrialScan limits the keys that are read to list the trials.
	maxTrialScan = 200_000
)

type trialList struct {
	Trials page[trialOutline] `json:"trials"`
	// Partial means that the search ended at maxTrialScan.
	Partial bool `json:"partial"`
}

type trialOutline struct {
	Name    string                 `json:"name"`
	Status  *trial.Entry           `json:"status"`
	Workers map[trial.Liveness]int `json:"workers"`
	Servers map[trial.Liveness]int `json:"servers"`
}

func trialsView(ctx context.Context, c *caller, query url.Values) (any, error) {
	below, err := unescape(query, "prefix")
	if err != nil {
		return nil, err
	}
	var names []trial.Name
	var list trialList
	paths := c.paths(strings.TrimSuffix(below, "/"))
	for _, path := range paths {
		found, whole, err := trial.Search(ctx, c, path, maxTrialScan/len(paths))
		if err != nil {
			return nil, err
		}
		names = append(names, found...)
		list.Partial = list.Partial || !whole
	}
	list.Trials = convertPage(pageOf(names, query, "skip", trialsPerPage), func(name trial.Name) trialOutline {
		t, failure := trial.Read(ctx, c, name)
		if failure != nil {
			if !backend.HasCode(failure, pb.Code_CODE_NOT_FOUND) { // not found means that it was just cleared
				err = failure
			}
			t = &trial.Trial{Name: name}
		}
		return outlineTrial(t)
	})
	return list, err
}

func outlineTrial(t *trial.Trial) trialOutline {
	o := trialOutline{
		escape(string(t.Name)), showOptional(t.Status), map[trial.Liveness]int{}, map[trial.Liveness]int{},
	}
	for _, worker := range t.Workers {
		o.Workers[worker.Liveness]++
	}
	for _, server := range t.GenServers {
		o.Servers[server.Liveness]++
	}
	return o
}

type trialDetail struct {
	trialOutline
	WorkerList      page[trial.Worker] `json:"worker_list"`
	ServerList      page[trial.Entry]  `json:"server_list"`
	OtherLost       page[trial.Entry]  `json:"other_lost"`
	ModelVersions   []trial.Entry      `json:"model_versions"`
	TrainingSamples *trial.Entry       `json:"training_samples"`
	WeightUpdate    *trial.Entry       `json:"weight_update"`
	OtherKeys       int64              `json:"other_keys"`
}

func trialView(ctx context.Context, c *caller, query url.Values) (any, error) {
	text, err := unescape(query, "name")
	if err != nil {
		return nil, err
	}
	name, err := trial.ParseName(text)
	if err != nil {
		return nil, pb.Errorf(pb.Code_CODE_INVALID, "%v", err)
	}
	t, err := trial.Read(ctx, c, name)
	if err != nil {
		return nil, err
	}
	slices.SortStableFunc(t.Workers, func(a, b trial.Worker) int {
		return trueFirst(a.Liveness == trial.Lost, b.Liveness == trial.Lost)
	})
	slices.SortStableFunc(t.GenServers, func(a, b trial.Entry) int {
		return trueFirst(a.Liveness == trial.Lost, b.Liveness == trial.Lost)
	})
	return trialDetail{
		trialOutline:  outlineTrial(t),
		WorkerList:    convertPage(pageOf(t.Workers, query, "workers", workersPerPage), showWorker),
		ServerList:    convertPage(pageOf(t.GenServers, query, "servers", workersPerPage), showEntry),
		OtherLost:     convertPage(pageOf(t.OtherLost, query, "lost", workersPerPage), showEntry),
		ModelVersions: lists.Map(lists.First(t.ModelVersions, workersPerPage), showEntry), OtherKeys: t.OtherKeys,
		TrainingSamples: showOptional(t.TrainingSamples), WeightUpdate: showOptional(t.WeightUpdate),
	}, nil
}

func showWorker(w trial.Worker) trial.Worker {
	w.Name, w.Status, w.LastStatus, w.Address = cell(w.Name), cell(w.Status), cell(w.LastStatus), cell(w.Address)
	return w
}

func showEntry(e trial.Entry) trial.Entry {
	e.Name, e.Value = cell(e.Name), cell(e.Value)
	return e
}

func showOptional(e *trial.Entry) *trial.Entry {
	if e == nil {
		return nil
	}
	return new(showEntry(*e))
}
