//! Things that must happen now and then, or the checks would pass for want of anything to check.

macro_rules! coverage_points {
    (of documents: $($own:ident),*; of the other suites: $($other:ident),*;) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub enum CoveragePoint { $($own,)* $($other,)* }

        impl CoveragePoint {
            pub const OF_DOCUMENTS: &[CoveragePoint] = &[$(CoveragePoint::$own),*];
        }
    };
}

coverage_points! {
    of documents:
        AcknowledgedCommit,
        CommitInDoubt,
        RefusedCommit,
        Rollback,
        RollbackToSavepoint,
        Get,
        Scan,
        FilteredScan,
        CopyFilteredOut,
        FilterGaveUp,
        ReadRepair,
        RoutineRepair,
        ManualRepair,
        Hint,
        DroppedHints,
        OutboxFull,
        ReceiptSparedHint,
        DrainInterrupted,
        TablesDropped,
        TableChangeInterrupted,
        SetAsideAfterwards,
        IndexBuilt,
        IndexDropped,
        TombstonePurged,
        ExpiredPurged,
        SweptPurged,
        RecordPurged,
        PurgeUnderFaults,
        ManualPurge,
        WriteAfterPurge,
        StaleData,
        CommitAcrossRounds,
        TransactionAcrossRounds,
        PatchOfPurgedRefused,
        SweptAway,
        ReferenceCut,
        ManualSweep,
        SweepUndoneByPatch,
        Migrated,
        MigrationDone,
        LeftTidy,
        Sync,
        Join,
        JoinWithData,
        WriteUnawareOfJoin,
        Leave,
        CommitWhileLeaving,
        RemovalOfDead,
        RemovalOfCutOff,
        RemovalDuringCut,
        Replacement,
        JoinerLost,
        CopiesSetAside,
        CopiesFromOne,
        CopiesFromFive,
        ReadWhileCopiesChange,
        ChangeWaited,
        ChangeCancelled,
        RemovedFenced,
        BackupRefusedPeer,
        BackupFenced,
        CloneVouchedFor,
        CloneFenced,
        CommitAtLocalLevel,
        CreateLostRace,
        Create,
        Drop,
        Crash,
        LockTimeout,
        SharedBatch,
        LostMessage,
        LateMessage,
        RepeatedMessage;
    of the other suites:
        Archived,
        ArchiveReopened,
        ClaimWon,
        SwapWon,
        DeleteWon,
        ConditionFailed,
        WonInDoubt;
}
